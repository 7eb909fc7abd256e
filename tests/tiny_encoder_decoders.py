"""Builders of tiny encoder-decoder checkpoints, with random weights."""

from copy import deepcopy

import torch
import transformers as hf
from tokenizers import processors

from tests.tiny_models import BOS, DECODER, EOS, PAD, VOCAB_SIZE, build_tokenizer, save_model

TOKENS = {"vocab_size": VOCAB_SIZE, "eos_token_id": EOS, "pad_token_id": PAD}
T5 = TOKENS | {
    **{"d_model": 32, "d_kv": 8, "d_ff": 64, "num_layers": 2, "num_heads": 4},
    **{"decoder_start_token_id": PAD, "initializer_factor": 3.0, "n_positions": 64},
}
BART = TOKENS | {
    **{"d_model": 32, "max_position_embeddings": 64, "init_std": 0.3},
    **{"encoder_layers": 2, "encoder_attention_heads": 4, "encoder_ffn_dim": 64},
    **{"decoder_layers": 2, "decoder_attention_heads": 4, "decoder_ffn_dim": 64},
    **{"bos_token_id": BOS, "decoder_start_token_id": EOS},
}
FORCED_END = {"forced_eos_token_id": EOS}
# The window is shorter than a prompt, all of which cross-attention must still see.
GEMMA = DECODER | {"head_dim": 8, "sliding_window": 6, "max_position_embeddings": 64}
GEMMA |= {"layer_types": ["sliding_attention", "full_attention"]}
BERT = DECODER | {"model_type": "bert", "max_position_embeddings": 64}
ENCODER_DECODERS = {
    "t5": T5,
    "mt5": T5,
    "umt5": T5,
    "longt5": T5,
    "switch_transformers": T5
    | {"num_decoder_layers": 2, "num_experts": 2}
    | {"num_sparse_encoder_layers": 1, "num_sparse_decoder_layers": 1},
    "bart": BART | FORCED_END,
    "plbart": BART | FORCED_END,
    "led": BART
    | {"attention_window": 8}
    | {"max_encoder_position_embeddings": 64, "max_decoder_position_embeddings": 64},
    "mbart": BART | FORCED_END,
    "marian": BART | FORCED_END | {"decoder_start_token_id": PAD},
    "pegasus": BART | FORCED_END | {"decoder_start_token_id": PAD, "init_std": 0.5},
    "pegasus_x": BART | FORCED_END | {"block_size": 8, "num_global_tokens": 4, "init_std": 0.5},
    "m2m_100": BART | {"init_std": 0.5, "max_position_embeddings": 512},
    "blenderbot": BART | FORCED_END,
    "blenderbot-small": BART | FORCED_END,
    "fsmt": BART
    | FORCED_END
    | {"src_vocab_size": VOCAB_SIZE, "tgt_vocab_size": VOCAB_SIZE, "max_position_embeddings": 512},
    "t5gemma": TOKENS
    | {"encoder": GEMMA, "decoder": GEMMA, "bos_token_id": BOS, "tie_word_embeddings": False},
    "encoder-decoder": TOKENS
    | {"encoder": BERT, "decoder": BERT | {"is_decoder": True, "add_cross_attention": True}}
    | {"decoder_start_token_id": BOS},
}


def build_encoder_decoder(folder, model_type, tokenizer=None, overrides=None, **generation_config):
    """Save one of `ENCODER_DECODERS`, and return its folder. Its prompts end in EOS."""
    if tokenizer is None:
        tokenizer = build_tokenizer()
        tokenizer.chat_template = None
        tokenizer.backend_tokenizer.post_processor = processors.TemplateProcessing(
            single=f"$A {tokenizer.eos_token}", special_tokens=[(tokenizer.eos_token, EOS)]
        )
    config = hf.CONFIG_MAPPING[model_type](
        **deepcopy(ENCODER_DECODERS[model_type]) | (overrides or {})
    )
    save_model(folder, hf.AutoModelForSeq2SeqLM, config, tokenizer)
    saved = hf.GenerationConfig.from_pretrained(folder)
    saved.update(**generation_config)
    saved.save_pretrained(folder)
    return str(folder)


def generated(model, token_ids, max_tokens, **settings):
    """The greedy output of `generate`, without the decoder's start token."""
    ids = torch.tensor([token_ids])
    settings |= {"max_new_tokens": max_tokens, "do_sample": False, "num_beams": 1}
    output = model.generate(input_ids=ids, attention_mask=torch.ones_like(ids), **settings)
    return output[0, 1:].tolist()
