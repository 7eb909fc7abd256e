"""Tiny encoders, and the core on the embedded engine in this process."""

import contextlib
import json
import string
from pathlib import Path

import torch
import transformers as hf

from enginebay.backends import start_engine
from enginebay.common.config.resolve import resolve
from enginebay.common.config.schema import ModelSpec
from enginebay.common.pipeline.codec import Codec
from enginebay.common.pipeline.model import Model
from tests.tiny_models import build_tokenizer

WINDOW = 40
ENCODER = {
    "vocab_size": 288,
    "hidden_size": 16,
    "intermediate_size": 32,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "max_position_embeddings": WINDOW,
    "initializer_range": 0.3,
}


def wordpiece():
    letters = [*string.ascii_letters, "é", "東"]
    pieces = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *letters, *(f"##{c}" for c in letters)]
    return hf.BertTokenizer({piece: id for id, piece in enumerate(pieces)}, do_lower_case=False)


def roberta_bytes():
    """Pairs are `<s> A </s></s> B </s>`, with no segment ids."""
    pieces = ["<s>", "<pad>", "</s>", "<unk>", "<mask>", *sorted(build_tokenizer().get_vocab())]
    vocabulary = {piece: id for id, piece in enumerate(pieces)}
    return hf.RobertaTokenizer(vocabulary, [], model_max_length=WINDOW - 2)


def bare_bytes():
    """A decoder's: no special tokens at all."""
    tokenizer = build_tokenizer()
    tokenizer.chat_template = None
    return tokenizer


FAMILIES = {
    "bert": (wordpiece, {}),
    "roberta": (roberta_bytes, {"type_vocab_size": 1}),
    "qwen3": (bare_bytes, {"num_key_value_heads": 2, "head_dim": 8, "pad_token_id": 258}),
    "t5": (wordpiece, {"d_kv": 8, "d_ff": 32}),
}


def build(folder, auto_class=hf.AutoModel, family="bert", **overrides):
    tokenizer, fields = FAMILIES[family]
    torch.manual_seed(0)
    config = hf.AutoConfig.for_model(family, **ENCODER | fields | overrides)
    auto_class.from_config(config).save_pretrained(folder)
    tokenizer().save_pretrained(folder)
    return str(folder)


def edit_json(folder, name, **fields):
    path = Path(folder, name)
    path.write_text(json.dumps((json.loads(path.read_text()) if path.exists() else {}) | fields))


@contextlib.asynccontextmanager
async def serve(folder, **spec):
    config = resolve(ModelSpec(model=str(folder), **spec), "transformers")
    engine = await start_engine(config)
    try:
        yield Model(config, Codec.load(config), engine)
    finally:
        await engine.close()
