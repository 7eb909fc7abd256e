"""The prefix cache, a full cache, cancelling and faults, through the seam."""

import asyncio
import threading

import pytest
import torch

from enginebay.common.errors import EngineDead, EngineError, InvalidRequest, LoadError, Overloaded
from tests.backends.transformers.helpers import (
    ask,
    assert_drained,
    greedy,
    random_prompt,
    reference_logprobs,
    reference_model,
    request,
)

BYTES_PER_TOKEN = 2 * 2 * (8 + 16 + 2) * 4  # The compiled step pads values to 16, and has 2 scales.
POISON = 270


def count_tokens(engine):
    """A list that gains the size of each forward pass."""
    sizes, runner = [], engine.stepper.runner
    run = runner.run
    runner.run = lambda chunks: sizes.append(sum(map(len, chunks))) or run(chunks)
    return sizes


async def test_long_prompt_is_chunked_and_shows_progress(load, tiny):
    engine = await load(tiny(), max_num_batched_tokens=16)
    reply = await ask(engine, random_prompt(50), 2)
    assert [len(step.token_ids) for step in reply.steps] == [0, 0, 0, 1, 1]
    assert (reply.prompt.num_tokens, reply.finish_reason) == (50, "length")
    whole = await load(tiny(), max_num_batched_tokens=16, enable_chunked_prefill=False)
    assert len((await ask(whole, random_prompt(50), 2)).steps) == 2


async def test_prefix_cache_covers_prompt_and_output(load, tiny):
    engine = await load(tiny())
    prompt = random_prompt(40)
    first = await ask(engine, prompt, 20)
    assert first.prompt.num_cached_tokens == 0
    longer = prompt + first.token_ids + [7]
    second = await ask(engine, longer)
    assert second.prompt.num_cached_tokens == 48
    assert second.token_ids == greedy(reference_model(tiny()), longer)
    assert (await ask(engine, [1, *prompt[1:]])).prompt.num_cached_tokens == 0


async def test_prefix_cache_can_be_turned_off(load, tiny):
    engine = await load(tiny(), enable_prefix_caching=False)
    await ask(engine, random_prompt(40))
    assert (await ask(engine, random_prompt(40))).prompt.num_cached_tokens == 0


async def test_concurrent_requests_compute_their_prefix_once(load, tiny):
    engine = await load(tiny(), max_num_batched_tokens=40)
    sizes, model = count_tokens(engine), reference_model(tiny())
    prompts = [[*random_prompt(96), index, index] for index in range(6)]
    replies = await asyncio.gather(*(ask(engine, prompt, 1) for prompt in prompts))
    assert sum(sizes) == 96 + 6 * 2
    assert [reply.token_ids for reply in replies] == [greedy(model, p, 1) for p in prompts]


async def test_prompt_logprobs_use_the_cache_up_to_their_start(load, tiny):
    engine, prompt = await load(tiny()), random_prompt(60)
    await ask(engine, prompt, 1)
    expected = reference_logprobs(reference_model(tiny()), prompt)
    for start, num_cached in [(1, 0), (32, 16), (33, 32), (60, 48)]:
        info = (await ask(engine, prompt, 1, prompt_logprobs=2, prompt_logprobs_start=start)).prompt
        assert info.num_cached_tokens == num_cached
        assert [each.token_id for each in info.logprobs] == prompt[start:]
        for each, row in zip(info.logprobs, expected[start - 1 :], strict=False):
            assert each.logprob == pytest.approx(row[each.token_id].item(), abs=1e-4)
            assert [token for token, _ in each.top] == row.topk(2).indices.tolist()


@pytest.mark.parametrize("model_type", ["llama", "gpt_oss"])
async def test_full_cache_preempts_without_changing_answers(load, tiny, model_type):
    engine = await load(tiny(model_type), kv_cache_memory_bytes=96 * BYTES_PER_TOKEN)
    assert engine.info.memory["kv_cache"] <= 96 * BYTES_PER_TOKEN
    fields = [{"temperature": 1.0, "seed": seed} for seed in range(4)] + [{}]
    alone = [await ask(engine, random_prompt(14, i), 40, **f) for i, f in enumerate(fields)]
    together = await asyncio.gather(
        *(ask(engine, random_prompt(14, i), 40, **f) for i, f in enumerate(fields))
    )
    assert engine.stepper.scheduler.num_preemptions > 0
    assert [reply.token_ids for reply in together] == [reply.token_ids for reply in alone]
    assert {reply.prompt.num_tokens for reply in together} == {14}
    assert_drained(engine)


async def test_context_limits(load, tiny, caplog):
    engine = await load(
        tiny(), kv_cache_memory_bytes=32 * BYTES_PER_TOKEN, num_speculative_tokens=8
    )
    assert "the context is 32 tokens, not 512" in caplog.text
    reply = await ask(engine, random_prompt(20), None, logit_bias={5: 100.0})
    assert (len(reply.token_ids), reply.finish_reason) == (12, "length")
    with pytest.raises(InvalidRequest, match="32 tokens"):
        await ask(engine, random_prompt(32))
    with pytest.raises(InvalidRequest, match="empty"):
        await ask(engine, [])


@pytest.mark.parametrize(
    ("engine_args", "message"),
    [
        ({"kv_cache_memory_bytes": 100}, "too few for one block"),
        ({"block_size": 0}, "block_size"),
        ({"block_sise": 8}, "did you mean 'block_size'"),
        ({"device": "abacus"}, "device is 'abacus'"),
        ({"quantization": "awq"}, "cannot apply quantization 'awq'"),
        ({"quantization": "int8", "cpu_kernels": "off"}, "needs the CPU kernels"),
        ({"cpu_kernels": "sse2"}, "choose from auto, "),
        ({"kv_cache_memory_bytes": 1 << 60}, "lower kv_cache_memory_bytes"),
    ],
)
async def test_bad_arguments_fail_the_load(load, tiny, engine_args, message):
    with pytest.raises(LoadError, match=message):
        await load(tiny(), **engine_args)


async def test_cancel_takes_effect_within_one_step(load, tiny):
    engine = await load(tiny())
    sizes, gate = count_tokens(engine), threading.Semaphore(1)
    run = engine.stepper.runner.run
    engine.stepper.runner.run = lambda chunks: gate.acquire(timeout=30) and run(chunks)
    steps = engine.generate(request(random_prompt(10), 400))
    await anext(steps)
    await steps.aclose()
    gate.release(1000)
    await ask(engine, random_prompt(5), 1)
    assert sizes in ([10, 5], [10, 1, 5])
    assert_drained(engine)


@pytest.mark.parametrize(
    ("fault", "error"),
    [
        (torch.OutOfMemoryError("CUDA out of memory"), Overloaded),
        (RuntimeError("DefaultCPUAllocator: can't allocate memory"), Overloaded),
        (IndexError("a fault in the model"), EngineError),
        (None, EngineError),
    ],
)
@pytest.mark.parametrize("model_type", ["llama", "mamba"])
async def test_a_fault_harms_only_its_request(load, tiny, model_type, fault, error):
    engine = await load(tiny(model_type), cpu_kernels="off")

    def poison(_, inputs, output):
        if fault and (inputs[0] == POISON).any():
            raise fault
        output[inputs[0] == POISON] = torch.nan

    engine.stepper.runner.model.get_input_embeddings().register_forward_hook(poison)
    prompt = random_prompt(20)
    bad, good = await asyncio.gather(
        ask(engine, [*prompt, POISON]), ask(engine, prompt), return_exceptions=True
    )
    assert type(bad) is error
    assert good.token_ids == greedy(reference_model(tiny(model_type)), prompt)
    assert_drained(engine)


async def test_death_of_the_step_thread_is_reported(load, tiny):
    engine = await load(tiny())
    engine.stepper.scheduler.schedule = lambda: 1 / 0
    for _ in range(2):
        with pytest.raises(EngineDead, match="ZeroDivisionError"):
            await ask(engine, [1])
    assert "ZeroDivisionError" in await engine.wait_dead()
