"""Tiny encoders, and the core on the embedded engine in this process."""

import asyncio
import contextlib
import json
import string
from pathlib import Path
from unittest import mock

import numpy as np
import torch
import transformers as hf
from sentence_transformers import SentenceTransformer
from sentence_transformers.base.modules import Transformer

from enginebay.backends import start_engine
from enginebay.backends.transformers import runtimes
from enginebay.backends.transformers.verify import verify
from enginebay.common.config.resolve import resolve
from enginebay.common.config.schema import ModelSpec
from enginebay.common.pipeline.codec import Codec
from enginebay.common.pipeline.model import Model
from enginebay.common.tasks.embedding import embed
from enginebay.common.text.tokenizer import SLICE_CHARS
from tests.tiny_models import build_tokenizer

WINDOW = 40
TEXTS = [
    "Ab",
    "Hello there",
    " café 東 ",
    "The Quick brown fox " * 5,
]
HUGE = "word " * SLICE_CHARS + "End"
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
    # A process for each first load would import torch again. The servers' tests cover that.
    with mock.patch.object(runtimes, "verify_apart", verify):
        engine = await start_engine(config)
    try:
        yield Model(config, Codec.load(config), engine)
    finally:
        await engine.close()


def build_embedder(tmp_path, *modules, family="bert"):
    auto_class = hf.AutoModelForTextEncoding if family == "t5" else hf.AutoModel
    encoder = Transformer(build(tmp_path / "base", auto_class, family), max_seq_length=24)
    SentenceTransformer(modules=[encoder, *modules]).save(str(tmp_path), create_model_card=False)
    return tmp_path


async def assert_embeds_as(folder, original=None, texts=TEXTS, **spec):
    original = original or SentenceTransformer(str(folder))
    async with serve(folder, **spec) as model:
        results = await asyncio.gather(*(embed(model, text) for text in texts))
    # The original tokenizes all of a huge text, slowly, so it gets only the two ends.
    texts = [text if len(text) < 999 else text[:500] + text[-503:] for text in texts]
    expected = [original.encode(text) for text in texts]
    np.testing.assert_allclose([r.vectors.to_numpy() for r in results], expected, atol=1e-4)
