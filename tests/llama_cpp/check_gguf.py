"""GGUF files that llama.cpp itself made. `make check-llama-cpp` runs these."""

import json
from pydoc_data.topics import topics

import gguf
import numpy as np
import pytest

from benchmarks import models, peers, quality
from enginebay.common.gguf.header import read_header
from enginebay.common.text.tokenizer import Tokenizer
from tests.backends.transformers.helpers import random_prompt, reference_logprobs, reference_model
from tests.gguf_files import HEADERS_FILE, write_family

from . import families
from .converting import converted_by

# Longer than every sliding window.
PROMPT = random_prompt(40)


@pytest.fixture(scope="module")
def converted():
    return converted_by(families)


def our_logprobs(path, token_ids, **engine_args):
    return quality.logprobs(next(quality.logits(path, [token_ids], **engine_args)))


def divergence(exact, actual):
    return (np.exp(exact) * (exact - actual)).sum(axis=1).mean()


def header_line(name, file):
    header = read_header(file)
    prefix, metadata = f"{header.architecture}.", header.metadata
    keys = {key.removeprefix(prefix): metadata[key] for key in metadata if key.startswith(prefix)}
    shapes = {tensor: info.shape for tensor, info in header.tensors.items()}
    return json.dumps([name, [header.architecture, keys, shapes]], separators=(",", ":")) + "\n"


def test_the_quick_tests_have_the_converters_headers(converted):
    text = "".join(header_line(name, converted / f"{name}-F32.gguf") for name in families.FAMILIES)
    (current := converted / HEADERS_FILE.name).write_text(text)
    assert HEADERS_FILE.read_text() == text, f"copy {current} to {HEADERS_FILE}"


@pytest.mark.parametrize("name", families.FAMILIES)
def test_a_converted_family_gives_the_logprobs_of_transformers(converted, name):
    model = reference_model(converted / name, families.auto_class(name))
    model.set_attn_implementation("eager")  # The others leave out Gemma 2's soft cap.
    exact = reference_logprobs(model, PROMPT).numpy()
    actual = our_logprobs(converted / f"{name}-F32.gguf", PROMPT, dtype="float32")
    np.testing.assert_allclose(actual, exact, atol=2e-3)
    # Rounding may send a token to another expert, so most tokens must be close, but not all.
    rounded = our_logprobs(converted / f"{name}-Q8_0.gguf", PROMPT)
    assert np.median(np.abs(rounded - exact)) < 0.1 * exact.std()


@pytest.mark.parametrize("name", families.FAMILIES)
def test_a_converted_family_gives_the_logprobs_of_llama_cpp(converted, name, tmp_path):
    # llama.cpp rounds YaRN's ramp whatever the header says, so here the header asks for that.
    data, key = (converted / f"{name}-F32.gguf").read_bytes(), b"yarn_truncate\7\0\0\0"
    (file := tmp_path / "model.gguf").write_bytes(data.replace(key + b"\0", key + b"\1"))
    theirs = quality.logprobs(peers.llama_cpp_logits(file, [PROMPT])[0])
    assert np.median(np.abs(our_logprobs(file, PROMPT) - theirs)) < 0.02 * theirs.std()


@pytest.mark.parametrize(
    "kind",
    [
        "Q4_0",
        "Q4_1",
        "Q5_0",
        "Q5_1",
        "Q2_K",
        "Q3_K_M",
        "Q4_K_M",
        "Q5_K_M",
        "Q6_K",
        "IQ4_NL",
        "IQ4_XS",
    ],
)
def test_a_recipe_gives_the_logprobs_of_its_dequantized_numbers(converted, tmp_path, kind):
    peers.quantize(converted / "qwen3_5-wide-F32.gguf", file := tmp_path / "narrow.gguf", kind)
    reader = gguf.GGUFReader(file)
    assert kind.removesuffix("_M") in {each.tensor_type.name for each in reader.tensors}
    floats = {each.name: gguf.dequantize(each.data, each.tensor_type) for each in reader.tensors}
    widened = write_family(tmp_path / "widened.gguf", "qwen3_5-wide", floats)
    exact = our_logprobs(widened, PROMPT)
    theirs = quality.logprobs(peers.llama_cpp_logits(file, [PROMPT])[0])
    assert divergence(exact, our_logprobs(file, PROMPT)) < 1.5 * divergence(exact, theirs) < 0.05


@pytest.mark.parametrize("kind", ["BF16", "Q8_0", "Q4_K_M"])
@pytest.mark.parametrize("model", ["smollm2-135m", "granite-4.0-350m", "granite-moe"])
def test_a_real_file_gives_the_logprobs_of_llama_cpp(model, kind):
    """Both round their inputs, so each is held against transformers on the unrounded weights."""
    file, folder = peers.gguf_file(model, kind), models.checkpoint(model)
    token_ids = Tokenizer.load(str(file)).encode(topics["exceptions"])[:128]
    exact = reference_logprobs(reference_model(folder), token_ids).numpy()
    theirs = quality.logprobs(peers.llama_cpp_logits(file, [token_ids])[0])
    ours = our_logprobs(file, token_ids)
    assert divergence(exact, ours) < 1.25 * divergence(exact, theirs) + 1e-4
    assert divergence(theirs, ours) < 2 * divergence(exact, theirs) + 1e-4
