import asyncio
import functools
import math
from collections import Counter

import pytest
import torch
import transformers as hf

from enginebay.backends.transformers.batch.sequence import Sequence
from enginebay.backends.transformers.sample import batched, host
from enginebay.common.engine import Sampling
from enginebay.common.errors import EngineError, InvalidRequest
from tests.backends.transformers.helpers import (
    ask,
    greedy,
    random_prompt,
    reference_logprobs,
    reference_model,
)

FILTERS = [
    {},
    {"temperature": 0.5},
    {"top_k": 3},
    {"top_p": 0.7},
    {"min_p": 0.3},
    {"typical_p": 0.5},
    {"temperature": 1.5, "top_k": 8, "top_p": 0.9, "min_p": 0.05, "typical_p": 0.8},
]


def warp(logits, temperature=1.0, top_k=0, top_p=1.0, min_p=0.0, typical_p=1.0):
    warpers = [hf.TemperatureLogitsWarper(temperature)]
    warpers += [hf.TopKLogitsWarper(top_k)] if top_k else []
    warpers += [hf.TopPLogitsWarper(top_p), hf.MinPLogitsWarper(min_p)]
    warpers += [hf.TypicalLogitsWarper(typical_p)] if typical_p < 1 else []
    return hf.LogitsProcessorList(warpers)(None, logits[None].clone())[0]


def random_logits(size, spread=1.5):
    return torch.randn(size, generator=torch.Generator().manual_seed(size)) * spread


@pytest.fixture(params=["host", "batched"])
def sample(request):
    if request.param == "host":
        return lambda logits, sequences: host.sample(list(logits.numpy()), sequences)
    return lambda logits, sequences: batched.sample(list(logits), sequences)


@pytest.fixture
def pick(sample):
    return functools.partial(pick_with, sample)


def pick_with(sample, logits, prompt=(), output=(), **fields):
    sequence = Sequence(list(prompt), Sampling(**{"temperature": 0.0} | fields))
    sequence.token_ids += output
    return sample(torch.tensor([logits]), [sequence])[0]


def test_a_mixed_batch_follows_transformers_distributions(sample):
    logits, count = random_logits(12), 1500
    sequences = [Sequence([], Sampling(seed=i, **f)) for i in range(count) for f in FILTERS]
    tokens = sample(logits.repeat(len(sequences), 1), sequences)
    for index, fields in enumerate(FILTERS):
        seen = Counter(tokens[index :: len(FILTERS)])
        for token, p in enumerate(warp(logits, **fields).softmax(-1).tolist()):
            assert abs(seen[token] - count * p) <= 4 * math.sqrt(count * p * (1 - p)), fields


@pytest.mark.parametrize(
    "fields", [{"top_p": 0.8}, {"top_p": 0.8, "typical_p": 0.7, "min_p": 0.01}]
)
def test_top_p_over_few_candidates_counts_the_whole_vocabulary(fields):
    logits = random_logits(5000, spread=3)
    scores, expected = logits - logits.max(), warp(logits, **fields).isfinite().nonzero()[:, 0]
    values, ids = batched.candidates(scores[None], [Sampling(**fields)], 512)
    assert sorted(ids[values.isfinite()]) == [*expected]
    assert sorted(host.candidates(scores.numpy(), Sampling(**fields))) == expected.tolist()


def test_top_p_of_a_flat_distribution_reaches_past_the_candidates(sample):
    logits = -torch.arange(2000) / 1e4
    sequences = [Sequence([], Sampling(seed=seed, top_p=0.5)) for seed in range(100)]
    assert 800 < max(sample(logits.repeat(100, 1), sequences)) < 1000


def test_bias_penalties_and_bans(pick):
    logits = [3.0, 2.0, 1.2, -1.0]
    assert pick(logits, logit_bias={3: 4.5}) == 3
    assert pick(logits, [0, 1], repetition_penalty=3.0) == 2
    assert pick(logits, [0, 1], repetition_penalty=3.0, repetition_window=1) == 0
    assert pick([-1.0, -1.5], [0], repetition_penalty=2.0) == 1
    assert pick(logits, [0], presence_penalty=2.0) == 0
    assert pick(logits, [], [0, 0], presence_penalty=0.6) == 0
    assert pick(logits, [], [0, 0], frequency_penalty=0.6) == 1
    assert pick(logits, [], [2], stop_token_ids=(0,), min_tokens=2) == 1
    assert pick(logits, [], [2, 2], stop_token_ids=(0,), min_tokens=2) == 0
    assert pick(logits, [], [3, 2], banned_sequences=((3, 2, 0), (1,))) == 2
    assert pick(logits, [], [2, 3], banned_sequences=((3, 2, 0),)) == 0


@pytest.mark.parametrize(
    "fields",
    [
        {"temperature": 1e-30},
        {"temperature": 1e-300},
        {"temperature": 1e300, "top_k": 1},
        {"temperature": 1.0, "top_p": 1e-300},
        {"temperature": 1.0, "top_p": 0.0},
        {"temperature": 1.0, "min_p": 1.0},
        {"temperature": 1e-3, "typical_p": 1e-30, "top_k": 2**40},
        {"temperature": 1e30, "logit_bias": {0: -math.inf, 2: -1e300}},
        {"temperature": 1.0, "logit_bias": {1: math.inf}},
        {"temperature": 1.0, "repetition_penalty": 1e-300},
        {"temperature": 1.0, "frequency_penalty": -1e300, "presence_penalty": -1e300},
    ],
)
def test_extreme_settings_give_their_limit(pick, fields):
    assert {pick([0.0, 2.0, 1.0], [], [1], seed=seed, **fields) for seed in range(10)} == {1}


def test_rows_without_an_answer_fail_alone(sample):
    logits = torch.tensor([[0, math.nan], [0, math.inf], [0, 1], [0, 99]])
    sequences = [Sequence([]) for _ in logits]
    sequences[2].sampling = Sampling(banned_sequences=((0,), (1,)))
    results = sample(logits, sequences)
    assert [*map(type, results[:3]), results[3]] == [EngineError, EngineError, InvalidRequest, 1]


@pytest.mark.parametrize("kernels", ["auto", "off"])
async def test_a_seed_gives_the_same_text_alone_and_in_a_batch(load, tiny, kernels):
    engine = await load(tiny(), cpu_kernels=kernels)
    fields = [{"temperature": 1.0, "seed": 0} | each for each in FILTERS]
    fields += [{"temperature": 1.0, "seed": seed} for seed in (-1, 2**32, 2**64)]
    alone = [(await ask(engine, [1, 2], 20, **each)).token_ids for each in fields]
    together = await asyncio.gather(*(ask(engine, [1, 2], 20, **each) for each in fields))
    assert [reply.token_ids for reply in together] == alone
    assert len(set(map(tuple, alone))) == len(fields)
    unseeded = [(await ask(engine, [1, 2], 20, temperature=2.0)).token_ids for _ in range(2)]
    assert unseeded[0] != unseeded[1]


@pytest.mark.parametrize("kernels", ["auto", "off"])
async def test_logprobs_are_the_models_own(load, tiny, kernels):
    engine, prompt = await load(tiny(), cpu_kernels=kernels), random_prompt(9)
    reply = await ask(engine, prompt, 5, logprobs=3, temperature=0.3, logit_bias={4: 50.0})
    assert [each.token_id for each in reply.logprobs] == reply.token_ids == [4] * 5
    expected = reference_logprobs(reference_model(tiny()), prompt + reply.token_ids)[8:-1]
    for each, row in zip(reply.logprobs, expected, strict=True):
        assert each.logprob == pytest.approx(row[4].item(), abs=1e-4)
        values, ids = row.topk(3)
        assert dict(each.top) == pytest.approx(
            dict(zip(ids.tolist(), values.tolist(), strict=True)), abs=1e-4
        )


async def test_a_stop_token_ends_the_reply_and_is_its_last(load, tiny):
    engine = await load(tiny())
    expected = greedy(reference_model(tiny()), [1, 2])
    reply = await ask(engine, [1, 2], stop_token_ids=(expected[3],))
    assert (reply.token_ids, reply.finish_reason) == (expected[:4], "stop")
