"""The TensorRT-LLM adapter on a stand-in. It shows that the known traps are avoided, no more."""

import asyncio
import json
import math
import os
import sys

import numpy as np
import pytest
import torch
from msgspec.structs import replace
from safetensors.torch import save_file

from enginebay.backends import start_engine
from enginebay.common.config.engines import ENGINE_TABLE
from enginebay.common.config.resolve import resolve
from enginebay.common.config.schema import LoraAdapter, ModelSpec
from enginebay.common.engine import Feature, GenerateRequest, Media, Sampling
from enginebay.common.engine.disaggregation import Phase
from enginebay.common.engine.tensor import Tensor
from enginebay.common.errors import EngineDead, EngineError, InvalidRequest, LoadError, Unsupported
from tests.backends.trtllm import stand_in
from tests.checkpoints import SMOLLM, fetch

END = 2  # The tokenizer's end-of-sequence token.
NORMALIZER = math.log(math.exp(10) + math.exp(9) + stand_in.VOCAB_SIZE - 2)


@pytest.fixture
def load(monkeypatch, tmp_path):
    for name, module in stand_in.modules().items():
        monkeypatch.setitem(sys.modules, name, module)
    monkeypatch.setattr(os, "environ", dict(os.environ))

    async def load(hf_config=(), adapters=(), **engine_args):
        shape = {"vocab_size": stand_in.VOCAB_SIZE, "max_position_embeddings": 64}
        (tmp_path / "config.json").write_text(json.dumps(shape | dict(hf_config)))
        spec = ModelSpec(model=str(tmp_path), adapters=adapters, engine_args=engine_args)
        config = replace(
            resolve(spec, "trtllm"),
            tokenizer_path=fetch(SMOLLM, weights=False),
            scratch_dir=str(tmp_path),
        )
        return await start_engine(config)

    return load


@pytest.fixture
async def trt(load):
    return await load()


def request(token_ids=(100,), extra=(), **fields):
    sampling = Sampling(**{"max_tokens": 4, "temperature": 0} | fields)
    return GenerateRequest(token_ids=list(token_ids), sampling=sampling, **dict(extra))


async def steps(engine, *args, **fields):
    return [step async for step in engine.generate(request(*args, **fields))]


async def run(engine, *args, **fields):
    taken = await steps(engine, *args, **fields)
    return [id for step in taken for id in step.token_ids], taken[-1].finish_reason


async def test_settings_are_translated(load):
    engine = await load(
        context_length=9000,
        gpu_memory_utilization=0.5,
        disable_radix_cache=True,
        enable_chunked_prefill=False,
        enforce_eager=True,
        max_num_seqs=3,
        tp_size=2,
        dtype="bf16",
        cache_type_k="fp8",
        cache_type_v="fp8",
        kv_cache_config={"max_tokens": 77},
    )
    args = engine._llm.args
    assert (args.max_seq_len, args.max_num_tokens, args.max_batch_size) == (9000, 9000, 3)
    assert (args.tensor_parallel_size, args.dtype, args.cuda_graph_config) == (2, "bfloat16", None)
    cache = {"enable_block_reuse": False, "free_gpu_memory_fraction": 0.5, "max_tokens": 77}
    assert args.kv_cache_config.model_dump() == cache | {"dtype": "fp8"}
    assert (engine.info.context_length, engine.info.dtype) == (9000, "bfloat16")
    assert (os.environ["TRTLLM_NO_USAGE_STATS"], os.environ["NCCL_SOCKET_IFNAME"]) == ("1", "lo")


async def test_another_engines_settings_only_warn(load, caplog):
    foreign = {
        "quantization": "awq",
        "data_parallel_size": 2,
        "swap_space": 4,
        "draft_model": "org/small",
        "speculative_config": {"method": "ngram"},
        "guided_decoding_backend": "xgrammar",
    }
    assert await run(await load(**foreign)) == ([101, 102, 103, 104], "length")
    assert all(name in caplog.text for name in foreign)


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ({"max_num_token": 8}, "did you mean 'max_num_tokens'"),
        ({"kv_cache_config": {"max_token": 8}}, "kv_cache_config; did you mean 'max_tokens'"),
        ({"tp_size": 8}, "1.2.1 could not load the model: OSError: too few GPUs"),
        ({"task": "embed"}, "only generates text"),
    ],
)
async def test_a_failed_load_names_the_cause(load, arguments, words):
    with pytest.raises(LoadError, match=words):
        await load(**arguments)


async def test_output_runs_to_the_end_of_the_context_and_comes_once(trt):
    assert await run(trt, max_tokens=None) == (list(range(101, 164)), "length")
    with pytest.raises(InvalidRequest, match="64 tokens"):
        await run(trt, range(64))


async def test_the_prompt_is_reported_once_with_its_cached_tokens(trt):
    await run(trt, [7, 8, 9])
    prompts = [step.prompt for step in await steps(trt, [7, 8, 9]) if step.prompt]
    assert [(one.num_tokens, one.num_cached_tokens) for one in prompts] == [(3, 2)]


@pytest.mark.parametrize(
    ("prompt", "fields", "expected"),
    [
        ([100], {"stop_token_ids": (102, 9)}, ([101, 102], "stop")),
        ([100], {"stop_token_ids": (104,)}, ([101, 102, 103, 104], "stop")),
        ([0], {}, ([1, END, 3, 4], "length")),
        ([100], {"stop_token_ids": (101,), "min_tokens": 9}, ([102, 103, 104, 105], "length")),
        ([100], {"logit_bias": {7: 50.0}}, ([7, 7, 7, 7], "length")),
        ([100], {"banned_sequences": ((101, 102), (105,))}, ([101, 103, 104, 106], "length")),
    ],
)
async def test_stop_tokens_bias_and_bad_words(trt, prompt, fields, expected):
    assert await run(trt, prompt, **fields) == expected


async def test_sampling_repeats_only_with_a_seed(trt):
    assert await run(trt, temperature=5, seed=-1) == await run(trt, temperature=5, seed=-1)
    assert await run(trt, temperature=5) != await run(trt, temperature=5)


async def test_logprobs(trt, load):
    (chosen,) = (await steps(trt, logprobs=0))[0].logprobs
    assert (chosen.token_id, chosen.top) == (101, ())
    assert chosen.logprob == pytest.approx(10 - NORMALIZER, abs=1e-3)
    taken = await steps(await load(sampler_type="TorchSampler"), logprobs=2, logit_bias={7: 50.0})
    tops = [[id for id, _ in one.top] for step in taken for one in step.logprobs]
    assert tops == [[101, 102], [8, 9], [8, 9], [8, 9]]


async def test_prompt_logprobs_are_whole_even_for_a_cached_prompt(trt):
    for _ in range(2):
        taken = await steps(trt, [5, 6, 8, 500], prompt_logprobs=1, prompt_logprobs_start=2)
        scored = taken[0].prompt.logprobs
        assert [(one.token_id, one.top[0][0]) for one in scored] == [(8, 7), (500, 9)]
        expected = [9 - NORMALIZER, -NORMALIZER]
        assert [one.logprob for one in scored] == pytest.approx(expected, abs=1e-3)


@pytest.mark.parametrize(
    ("sampler", "fields", "words"),
    [
        ("TRTLLMSampler", {"logprobs": 2}, "top_logprobs needs .* TorchSampler"),
        ("TRTLLMSampler", {"logprobs": 0, "temperature": 0.5}, "logprobs with a temperature"),
        ("TRTLLMSampler", {"top_k": 2000, "temperature": 1}, "top_k can be at most 1024"),
        ("TRTLLMSampler", {"min_tokens": 2, "stop_token_ids": (1, 2)}, "min_tokens"),
        ("TorchSampler", {"presence_penalty": 1}, "presence_penalty needs .* TRTLLMSampler"),
        ("TorchSampler", {"seed": 1, "temperature": 1}, "seed"),
    ],
)
async def test_what_a_sampler_would_ignore_is_refused(load, sampler, fields, words):
    engine = await load(sampler_type=sampler)
    assert (Feature.MIN_P in engine.info.features) == (sampler == "TRTLLMSampler")
    with pytest.raises(Unsupported, match=words):
        await run(engine, **fields)


async def test_grammars(trt):
    pair = {"grammar": "start: <[70]> <[60]>"}
    assert await run(trt, extra=pair, stop_token_ids=(END,)) == ([70, 60, END], "stop")
    assert await run(trt, extra=pair) == ([70, 60], "stop")
    with pytest.raises(InvalidRequest, match="nowhere"):
        await run(trt, extra={"grammar": "start: nowhere"})


async def test_closing_the_stream_aborts_the_request(trt):
    stream = trt.generate(request())
    await anext(stream)
    await stream.aclose()
    await run(trt)
    assert [result.is_aborted for result in trt._llm.requests] == [True, False]


async def test_images(load):
    engine = await load({"vision_config": {}})
    image = Media("image", Tensor.from_numpy(np.zeros((2, 2, 3), np.uint8)), "black")
    assert set(Feature) - engine.info.features == set(ENGINE_TABLE["trtllm"].lacks)
    taken = await steps(engine, extra={"text": "<image>", "media": (image,)})
    assert taken[0].prompt.num_tokens == stand_in.TOKENS_PER_IMAGE
    with pytest.raises(InvalidRequest, match="placeholder"):
        await run(engine, extra={"text": "none", "media": (image,)})
    with pytest.raises(InvalidRequest, match="80 tokens"):
        await run(engine, extra={"text": "<image><image>", "media": (image, image)})
    assert engine._llm.requests[-1].is_aborted


def write_adapter(folder, module):
    folder.mkdir()
    (folder / "adapter_config.json").write_text('{"peft_type": "LORA", "lora_alpha": 2}')
    key = f"base_model.model.model.layers.0.{module}"
    factors = {f"{key}.lora_A.weight": torch.ones(2, 4), f"{key}.lora_B.weight": torch.ones(4, 2)}
    save_file(factors, folder / "adapter_model.safetensors")
    return LoraAdapter(folder.name, str(folder))


async def test_lora(load, tmp_path):
    adapters = write_adapter(tmp_path / "a", "q_proj"), write_adapter(tmp_path / "b", "up_proj")
    engine = await load(adapters=adapters)
    lora = engine._llm.args.lora_config
    assert (lora.lora_target_modules, lora.max_loras) == (["attn_q", "mlp_gate"], 3)
    for name in ("b", None):
        await run(engine, extra={"adapter": name})
    assert [one.lora and one.lora.lora_name for one in engine._llm.requests] == ["b", None]


async def test_lora_on_a_module_that_the_engine_lacks_is_refused(load, tmp_path):
    with pytest.raises(LoadError, match="lm_head"):
        await load(adapters=(write_adapter(tmp_path / "a", "lm_head"),))


async def test_disaggregation(trt, load):
    prefill = {"disaggregation": Phase(request_type="context_only")}
    with pytest.raises(Unsupported, match="cache_transceiver_config"):
        await run(trt, extra=prefill)
    engine = await load(cache_transceiver_config={"backend": "DEFAULT"})
    assert await run(engine, extra=prefill) == ([101], "length")
    decode = Phase(
        request_type="generation_only",
        context_request_id="12",
        first_token_ids=(101,),
        opaque_state=b"state",
    )
    await run(engine, extra={"disaggregation": decode})
    part = engine._llm.requests[-1].part
    assert (part.ctx_request_id, part.first_gen_tokens, part.opaque_state) == (12, [101], b"state")
    with pytest.raises(InvalidRequest, match="a number"):
        await run(engine, extra={"disaggregation": replace(decode, context_request_id="x")})


def raising(error):
    def fault(result):
        raise error

    return fault


@pytest.mark.parametrize(
    ("fault", "error", "words"),
    [
        (raising(stand_in.RequestError("out of memory")), EngineError, "out of memory"),
        (raising(stand_in.RequestError("LLGuidance matcher error")), InvalidRequest, "grammar"),
        (lambda one: setattr(one.outputs[0], "finish_reason", "timeout"), EngineError, "timeout"),
    ],
)
async def test_a_failed_request_is_an_error_and_the_engine_lives(trt, fault, error, words):
    trt._llm.faults.append(fault)
    with pytest.raises(error, match=words):
        await run(trt)
    assert await run(trt, max_tokens=1) == ([101], "length")


async def test_a_worker_that_dies_is_noticed_while_idle(trt):
    trt._llm._executor.mpi_futures[0].set_exception(RuntimeError("illegal memory access"))
    assert "illegal memory access" in await asyncio.wait_for(trt.wait_dead(), 5)
    with pytest.raises(EngineDead):
        await run(trt)


async def test_a_background_error_in_a_request_is_the_engines_death(trt):
    trt._llm.faults.append(raising(RuntimeError("the dispatcher failed")))
    trt._llm.shutdown()
    with pytest.raises(EngineDead, match="dispatcher"):
        await run(trt)
    assert "dispatcher" in await asyncio.wait_for(trt.wait_dead(), 5)
