"""Grammars and prompt lookup: both may make a step yield several tokens."""

import asyncio
import json
import math
import re

import pytest

from enginebay.backends.transformers.sample.grammar import GrammarMatcher
from enginebay.backends.transformers.schedule.speculation import PromptLookup
from enginebay.common.errors import InvalidRequest
from tests.backends.transformers.helpers import ask, assert_drained, random_prompt
from tests.tiny_models import EOS, PAD, VOCAB_SIZE, build_tokenizer

TOKENIZER = build_tokenizer()
SCHEMA = {
    "type": "object",
    "properties": {"temperature_unit": {"enum": ["celsius", "kelvin"]}, "ok": {"type": "boolean"}},
    "required": ["temperature_unit", "ok"],
    "additionalProperties": False,
    "x-guidance": {"whitespace_flexible": False},
}


@pytest.mark.parametrize("model_type", ["llama", "mamba"])
async def test_schema_is_enforced(load, tiny, model_type):
    engine = await load(tiny(model_type))
    fields = {"grammar": f"start: %json {json.dumps(SCHEMA)}", "stop_token_ids": (EOS,)}
    for reply in await asyncio.gather(
        *(ask(engine, [1], 99, temperature=2.0, seed=seed, **fields) for seed in range(3))
    ):
        assert (reply.token_ids[-1], reply.finish_reason) == (EOS, "stop")
        assert json.loads(TOKENIZER.decode(reply.token_ids[:-1])).keys() == set(SCHEMA["required"])


async def test_forced_tokens_take_few_steps_and_keep_their_logprobs(load, tiny):
    engine = await load(tiny())
    reply = await ask(
        engine, [1], 99, grammar='start: "a fixed text" /[0-9]/ " and more"', logprobs=0
    )
    assert re.fullmatch(r"a fixed text\d and more", TOKENIZER.decode(reply.token_ids))
    assert (len(reply.steps), reply.finish_reason) == (3, "stop")
    scored = (await ask(engine, [1, *reply.token_ids], 1, prompt_logprobs=0)).prompt.logprobs
    expected = [each.logprob for each in scored]
    assert [each.logprob for each in reply.logprobs] == pytest.approx(expected, abs=1e-4)
    cut = await ask(engine, [1], 5, grammar='start: "a fixed text"')
    assert (TOKENIZER.decode(cut.token_ids), cut.finish_reason) == ("a fix", "length")


async def test_any_stop_token_ends_a_grammar_but_only_when_it_may_end(load, tiny):
    engine = await load(tiny())
    fields = {"grammar": "start: /[0-9]{3,}/", "logit_bias": {PAD: 90.0, EOS: 99.0}}
    reply = await ask(engine, [1], stop_token_ids=(PAD,), **fields)
    assert re.fullmatch(r"\d{3}<\|pad\|>", TOKENIZER.decode(reply.token_ids))
    assert re.fullmatch(r"\d{12}", TOKENIZER.decode((await ask(engine, [1], **fields)).token_ids))
    short = await ask(engine, [1], grammar='start: "ab"', stop_token_ids=(EOS,), min_tokens=9)
    assert (TOKENIZER.decode(short.token_ids), short.finish_reason) == ("ab", "stop")


@pytest.mark.parametrize(
    ("grammar", "fields"),
    [
        ("start: nothing", {}),
        ("start: (((", {}),
        ('start: a\na: a a a a | a a | "x" |', {}),
        ('start: "a"', {"logit_bias": {TOKENIZER.encode("a")[0]: -math.inf}}),
    ],
)
async def test_a_failing_grammar_fails_only_its_request(load, tiny, monkeypatch, grammar, fields):
    monkeypatch.setattr(f"{GrammarMatcher.__module__}.SECONDS_PER_TOKEN", 0.005)
    engine = await load(tiny())
    alone = await ask(engine, [3], 30)
    bad, good = await asyncio.gather(
        ask(engine, [1], 500, grammar=grammar, **fields),
        ask(engine, [3], 30),
        return_exceptions=True,
    )
    assert type(bad) is InvalidRequest
    assert "grammar" in str(bad)
    assert good.token_ids == alone.token_ids
    assert_drained(engine)


def test_lookup_widens_while_the_copy_lasts():
    lookup, tokens = PromptLookup(0, 8), [*range(30), 99, 3, 4]
    assert lookup.propose(tokens) == [5, 6]
    assert lookup.propose(tokens := [*tokens, 5, 6, 7]) == [8, 9, 10, 11]
    assert lookup.propose(tokens := [*tokens, 8, 9, 10, 11, 12]) == [*range(13, 21)]
    assert lookup.propose([*tokens, 13, 77]) == []


@pytest.mark.parametrize("model_type", ["llama", "gemma3_text"])
async def test_speculation_changes_neither_greedy_nor_sampled_text(load, tiny, model_type):
    """Equal text for every seed means an equal distribution."""
    plain = await load(tiny(model_type))
    guessing = await load(tiny(model_type), num_speculative_tokens=6, block_size=4)
    # With three tokens to choose from, guesses are often right and often wrong.
    few = {"logit_bias": dict.fromkeys(range(3, VOCAB_SIZE), -math.inf), "frequency_penalty": 0.05}
    fields = [few] + [few | {"temperature": 1.0, "seed": seed} for seed in range(5)]
    expected, actual = [
        await asyncio.gather(*(ask(engine, random_prompt(9), 50, **each) for each in fields))
        for engine in (plain, guessing)
    ]
    assert [reply.token_ids for reply in actual] == [reply.token_ids for reply in expected]
    assert all(len(reply.steps) < 50 for reply in actual)
    # Rejected guesses must not have reached the prefix cache.
    longer = random_prompt(9) + actual[1].token_ids
    assert (await ask(guessing, longer)).token_ids == (await ask(plain, longer)).token_ids
