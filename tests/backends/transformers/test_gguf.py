"""GGUF files on the embedded engine. `make check-llama-cpp` has those of llama.cpp's converter."""

import math
import random
import struct
from pathlib import Path

import gguf
import numpy as np
import pytest
import torch
from transformers import LlamaConfig, LlamaForCausalLM

from enginebay.common.errors import LoadError
from enginebay.common.gguf.header import read_header
from tests.gguf_files import HEADERS, llama_tensors, write_family, write_llama
from tests.harness import chat, run_server

from .helpers import ask, random_prompt, reference_logprobs, running_engine

PROMPT = random_prompt(20)


async def prompt_logprobs(file, **engine_args):
    async with running_engine(str(file), **engine_args) as engine:
        reply = await ask(engine, PROMPT, 1, prompt_logprobs=0)
    return [each.logprob for each in reply.prompt.logprobs]


def llama_with(tensors):
    """transformers' model with these tensors, whose queries and keys are in ggml's order."""
    sizes = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2, "vocab_size": 259}
    config = LlamaConfig(num_attention_heads=4, num_key_value_heads=2, rms_norm_eps=1e-5, **sizes)
    model, names = LlamaForCausalLM(config), gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, 2)
    for name, parameter in model.named_parameters():
        values = torch.tensor(tensors[names.get_name(name, (".weight",))], dtype=torch.float32)
        if "q_proj" in name or "k_proj" in name:
            values = values.reshape(-1, 8, 2, 64).transpose(1, 2).reshape(values.shape)
        parameter.data = values
    return model


@pytest.mark.parametrize(("kind", "tolerance"), [("F32", 1e-3), ("Q4_0", 0.2)])
async def test_a_split_file_gives_the_logprobs_of_its_numbers(tmp_path, kind, tolerance):
    scheme = gguf.GGMLQuantizationType[kind]
    matrices = {name: np.float32(t) for name, t in llama_tensors().items() if t.ndim == 2}
    stored = {name: (values, kind) for name, values in matrices.items()}
    file = write_llama(tmp_path / "model.gguf", {}, stored, split_max_tensors=8)
    rounded = {n: gguf.dequantize(gguf.quantize(t, scheme), scheme) for n, t in matrices.items()}
    rows = reference_logprobs(llama_with(llama_tensors() | rounded), PROMPT)
    expected = rows[range(len(PROMPT) - 1), PROMPT[1:]].numpy()
    assert np.abs(await prompt_logprobs(file) - expected).mean() < tolerance


@pytest.mark.parametrize("name", HEADERS)
async def test_each_family_reads_all_that_the_converter_writes(tmp_path, name):
    logprobs = await prompt_logprobs(write_family(tmp_path / "model.gguf", name))
    assert len(logprobs) == len(PROMPT) - 1 and all(-math.inf < each < 0 for each in logprobs)


@pytest.mark.parametrize("is_long", [False, True])
async def test_longrope_takes_its_long_factors_past_the_original_window(tmp_path, is_long):
    short, long = np.full(8, 2.0), np.full(8, 8.0)
    keys = {"llama.rope.scaling.original_context_length": 16 if is_long else 32}
    both = {"rope_factors_short.weight": short, "rope_factors_long.weight": long}
    linear = {"llama.rope.scaling.factor": 8.0 if is_long else 2.0}
    actual = await prompt_logprobs(write_llama(tmp_path / "longrope.gguf", keys, both))
    expected = await prompt_logprobs(write_llama(tmp_path / "linear.gguf", linear))
    assert actual == pytest.approx(expected, abs=1e-3)


def test_a_server_chats_without_torch_or_transformers(tmp_path):
    file, env = write_llama(tmp_path / "model.gguf"), {"PYTHONPROFILEIMPORTTIME": "1"}
    with run_server("--model", str(file), engine="transformers", env=env) as server:
        assert server.predict(chat("Hello", Tokens=4, IgnoreEOS=True)).tokens == 4
        imported = {line.rpartition("|")[2].strip() for line in server.log.splitlines()}
    assert "enginebay.backends.transformers.weights.gguf" in imported
    assert not imported & {"torch", "transformers"}


@pytest.mark.parametrize(
    ("tensors", "message"),
    [
        ({"blk.2.ffn_up.weight": np.ones((96, 64))}, r"layers\.2\.mlp\.up_proj"),
        ({"blk.1.ffn_norm.bias": np.ones(64)}, r"layers\.1\.post_attention_layernorm\.bias"),
        ({"blk.1.ffn_down.weight": None}, r"layers\.1\.mlp\.down_proj"),
        ({"blk.0.attn_k.weight": np.ones((48, 64))}, r"blk\.0\.attn_k"),
        ({"blk.1.ffn_down.weight": np.ones((64, 128))}, r"layers\.1\.mlp\.down_proj"),
    ],
)
async def test_an_unused_missing_or_misshapen_tensor_is_named(tmp_path, tensors, message):
    with pytest.raises(LoadError, match=rf"model\.gguf.*{message}"):
        await prompt_logprobs(write_llama(tmp_path / "model.gguf", {}, tensors))


@pytest.mark.parametrize("setting", [{"device": "cuda"}, {"cpu_kernels": "off"}])
async def test_a_setting_that_needs_torch_is_refused(tmp_path, setting):
    with pytest.raises(LoadError, match=f"cannot run .*because {next(iter(setting))} is"):
        await prompt_logprobs(write_llama(tmp_path / "model.gguf"), **setting)


def lie(file: Path, rng):
    """Change one of the header's counts, or a tensor's shape but not its size."""
    header, data = read_header(file), bytearray(file.read_bytes())
    counts = [k for k, v in header.metadata.items() if type(v) is int and "token" not in k]
    matrices = [name for name, info in header.tensors.items() if len(info.shape) > 1]
    name = rng.choice(rng.choice([counts, matrices]))
    at = data.index(struct.pack("<Q", len(name)) + name.encode()) + 8 + len(name) + 4
    if name in counts:
        count = header.metadata[name]
        struct.pack_into("<I", data, at, rng.choice([1, count // 2, count + 1, 2 * count, 1 << 30]))
    else:
        columns, rows = struct.unpack_from("<2Q", data, at)
        struct.pack_into("<2Q", data, at, *rng.choice([(rows, columns), (rows * columns, 1)]))
    file.write_bytes(data)


@pytest.mark.parametrize("name", ["gemma4", "qwen3_5_moe", "nemotron_h_moe", "deepseek_v3"])
async def test_a_lying_header_is_refused_or_runs(tmp_path, name):
    whole, rng = write_family(tmp_path / "whole.gguf", name).read_bytes(), random.Random(name)
    refused = 0
    for number in range(15):
        (file := tmp_path / f"{number}.gguf").write_bytes(whole)
        lie(file, rng)
        try:
            await prompt_logprobs(file, max_model_len=None)
        except LoadError as error:
            assert "GGUF" in str(error) or file.name in str(error)
            refused += 1
    assert refused > 3
