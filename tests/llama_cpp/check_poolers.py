"""Embedders and rerankers that llama.cpp's converter made. `make check-llama-cpp` runs these."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers as hf
from sentence_transformers import CrossEncoder, SentenceTransformer

from benchmarks import models, peers
from enginebay.common.engine import Feature, PoolRequest
from enginebay.common.tasks.embedding import embed, embed_all
from enginebay.common.tasks.rerank import rerank
from tests.checkpoints import CROSS_ENCODER, MINILM, fetch
from tests.common.tasks.support import serve

from . import poolers
from .converting import converted_by

TOKEN_IDS = list(range(40, 80))  # Longer than every window.
QUERY = "How many people live in Berlin?"
TEXTS = [
    "Berlin has about 3.7 million inhabitants.",
    "Berlin is well known for its museums and cafés.",
    "Knead the dough for ten minutes, then let it rest.",
]


@pytest.fixture(scope="module")
def converted():
    return converted_by(poolers)


@torch.no_grad()
def original_output(folder):
    ids = torch.tensor([TOKEN_IDS])
    if folder.name == "qwen3-reranker":
        logits = hf.AutoModelForCausalLM.from_pretrained(folder)(ids).logits[0, -1]
        return logits[[poolers.YES]] - logits[poolers.NO]
    if folder.name.endswith("reranker"):
        return hf.AutoModelForSequenceClassification.from_pretrained(folder)(ids).logits[0]
    features = {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
    return SentenceTransformer(str(folder)).eval()(features)["sentence_embedding"][0]


@pytest.mark.parametrize("name", poolers.POOLERS)
async def test_a_converted_model_gives_the_originals_output(converted, name):
    expected = original_output(converted / name)
    output = Feature.RERANK if name.endswith("reranker") else Feature.EMBED
    for kind, tolerance in (("F32", 1e-3), ("Q8_0", 0.05)):
        async with serve(converted / f"{name}-{kind}.gguf") as model:
            actual = await model.engine.pool(PoolRequest(output=output, token_ids=TOKEN_IDS))
        np.testing.assert_allclose(actual.to_numpy(), expected, atol=tolerance, rtol=tolerance)


def real_file(model, kind):
    if not (file := models.STORE / f"{Path(model).name}-{kind}.gguf").exists():
        command = [sys.executable, peers.LLAMA_CPP_SOURCE / "convert_hf_to_gguf.py", fetch(model)]
        subprocess.run([*command, "--outtype", kind, "--outfile", file], check=True)
    return file


def llama_cpp(file, token_ids):
    command = [peers.PYTHON, peers.HERE / "llama_tools.py", "pool", file]
    return np.array(
        json.loads(subprocess.check_output(command, input=json.dumps(token_ids).encode()))
    )


async def test_minilm_embeds_as_the_original_and_as_llama_cpp():
    original, file = SentenceTransformer(fetch(MINILM)), real_file(MINILM, "q8_0")
    async with serve(file) as model:
        ours = np.array([each.vectors.to_numpy() for each in await embed_all(model, TEXTS)])
        states = await embed(model, TEXTS[0], per_token=True)
    theirs = llama_cpp(file, original.tokenizer(TEXTS)["input_ids"])
    assert states.vectors.shape == (len(original.tokenizer.encode(TEXTS[0])), 384)
    assert (ours * original.encode(TEXTS)).sum(axis=1).min() > 0.999
    assert ((ours * theirs).sum(axis=1) / np.linalg.norm(theirs, axis=1)).min() > 0.999


async def test_a_bert_cross_encoder_ranks_without_the_layer_that_its_file_lacks(caplog):
    original, file = CrossEncoder(fetch(CROSS_ENCODER)), real_file(CROSS_ENCODER, "f16")
    original.model.bert.pooler.forward = lambda states: states[:, 0]
    async with serve(file) as model:
        results = (await rerank(model, QUERY, TEXTS)).results
    expected = original.predict([(QUERY, text) for text in TEXTS])
    assert [result.index for result in results] == [0, 1, 2]
    np.testing.assert_allclose([result.score for result in results], expected, atol=0.01)
    assert "pooler" in caplog.text
