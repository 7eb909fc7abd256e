"""Builds a tiny embedder or reranker of each kind, and converts it with llama.cpp's own converter.

Usage: python -m tests.llama_cpp.poolers LLAMA_CPP_SOURCE FOLDER
"""

import json
import sys
from pathlib import Path

from tests.tiny_models import build_tokenizer

VOCAB_SIZE = len(build_tokenizer())
BASE = {"vocab_size": VOCAB_SIZE, "hidden_size": 64, "intermediate_size": 96, "pad_token_id": 1}
BASE |= {"num_hidden_layers": 2, "num_attention_heads": 2, "max_position_embeddings": 128}
DECODER = {"num_key_value_heads": 1, "head_dim": 32, "tie_word_embeddings": True}
MODERN = {"num_hidden_layers": 4, "local_attention": 12, "layer_norm_eps": 1e-5}
MODERN |= dict.fromkeys(("bos_token_id", "eos_token_id", "cls_token_id", "sep_token_id"), 0)
GEMMA = DECODER | {"num_hidden_layers": 6, "sliding_window": 12, "query_pre_attn_scalar": 32}
# The converter knows Nomic's config only as its publisher wrote it.
NOMIC = {"n_positions": 8192, "activation_function": "swiglu", "rotary_emb_scale_base": None}
NOMIC |= dict.fromkeys(("causal", "qkv_proj_bias", "mlp_fc1_bias", "mlp_fc2_bias"), False)
NOMIC |= {"prenorm": False, "rotary_emb_fraction": 1.0, "rotary_emb_interleaved": False}
POOLERS = {
    "bert": ("bert", "cls", {}),
    "xlm-roberta": ("xlm-roberta", "mean", {"type_vocab_size": 1}),
    "xlm-roberta-reranker": ("xlm-roberta", None, {"type_vocab_size": 1}),
    "modernbert": ("modernbert", "mean", MODERN),
    "modernbert-reranker": ("modernbert", None, MODERN | {"classifier_pooling": "mean"}),
    "nomic": ("nomic_bert", "mean", NOMIC),
    "gemma": ("gemma3_text", "mean", GEMMA | {"use_bidirectional_attention": True}),
    "qwen3": ("qwen3", "lasttoken", DECODER),
    "qwen3-reranker": ("qwen3", None, DECODER),
}
"""Each one's `model_type`, its pooling if it embeds, and its config."""
YES, NO = 7, 9


def build(name, folder):
    import torch
    import transformers as hf
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer import modules as st

    model_type, mode, fields = POOLERS[name]
    auto_class = hf.AutoModel if mode else hf.AutoModelForSequenceClassification
    auto_class = hf.AutoModelForCausalLM if model_type == "qwen3" else auto_class
    torch.manual_seed(0)
    model = auto_class.from_config(
        hf.AutoConfig.for_model(model_type, num_labels=1, **BASE | fields)
    )
    for parameter in model.parameters():
        parameter.data += 0.1 * torch.randn_like(parameter)
    tokenizer = build_tokenizer()
    tokenizer.chat_template = None
    tokenizer.save_pretrained(folder)
    model.save_pretrained(folder)
    if mode:
        sizes = [(64, 96), (96, 64)] if name == "gemma" else []
        dense = [st.Dense(*size, bias=False, activation_function=None) for size in sizes]
        modules = [st.Transformer(str(folder)), st.Pooling(64, mode), *dense, st.Normalize()]
        SentenceTransformer(modules=modules).save(str(folder), create_model_card=False)
        model.save_pretrained(folder)


def convert(folder):
    import conversion
    import gguf

    from tests.gguf_files import add_metadata, byte_vocabulary

    def find_rerank_config(self):
        self.is_rerank = self.is_tied_embeddings = True
        self.token_true_id, self.token_false_id = YES, NO

    config = json.loads((folder / "config.json").read_text())
    converter = conversion.get_model_class(config["architectures"][0])
    # It accepts only vocabularies that it knows, and these models have the tests' own.
    vocabulary = byte_vocabulary(VOCAB_SIZE)
    del vocabulary["tokenizer.chat_template"]
    converter.set_vocab = lambda self: add_metadata(self.gguf_writer, vocabulary)
    converter._is_tokenizer_xlmroberta = lambda self: False
    converter._find_rerank_config = find_rerank_config
    for kind in ("ALL_F32", "MOSTLY_Q8_0"):
        converter.module_paths = []
        file = folder.with_name(f"{folder.name}-{kind.partition('_')[2]}.gguf")
        options = {"eager": True, "sentence_transformers_dense_modules": folder.name == "gemma"}
        converter(folder, gguf.LlamaFileType[kind], file, **options).write()


if __name__ == "__main__":
    source, target = map(Path, sys.argv[1:])
    sys.path[:0] = [str(source), str(source / "gguf-py")]
    for name in POOLERS:
        if not (target / f"{name}-Q8_0.gguf").exists():
            build(name, target / name)
            convert(target / name)
