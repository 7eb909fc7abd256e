"""Grammars and prompt lookup: both may make a step yield several tokens."""

import asyncio
import json
import math
import random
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
    lookup, tokens, widths = PromptLookup(0), [*range(60), 99, 3, 4], []
    for _ in range(7):
        draft = lookup.propose(tokens, 8, 0.45)
        assert draft == [*range(tokens[-1] + 1, 60)][: len(draft)]
        tokens += [*draft, tokens[-1] + len(draft) + 1]
        widths.append(len(draft))
    assert widths == [0, 1, 2, 6, 8, 8, 8]
    assert lookup.propose([*tokens, 77], 8, 0.45) == []


def test_lookup_backs_off_where_matches_mislead_and_resumes_for_a_copy():
    lookup, tokens, rng, num_drafted = PromptLookup(0), [], random.Random(0), 0
    for _ in range(2000):
        tokens.append(rng.randrange(12))
        num_drafted += len(lookup.propose(tokens, 8, 0.45))
    assert num_drafted < 40
    for token in 2 * [*range(100, 120)]:
        tokens.append(token)
        draft = lookup.propose(tokens, 8, 0.45)
    assert draft == [*range(100, 108)]


@pytest.mark.parametrize("model_type", ["gemma3_text", "gpt2", "qwen3_5_text", "granite_h"])
async def test_speculation_changes_neither_greedy_nor_sampled_text(load, tiny, model_type):
    """Equal text for every seed means an equal distribution."""
    plain = await load(tiny(model_type), num_speculative_tokens=0)
    drafting = await load(tiny(model_type), num_speculative_tokens=6)
    # With three tokens to choose from, drafts are often right and often wrong.
    few = {"logit_bias": dict.fromkeys(range(3, VOCAB_SIZE), -math.inf), "frequency_penalty": 0.05}
    fields = [few] + [few | {"temperature": 1.0, "seed": seed} for seed in range(2)]
    expected, actual = [
        await asyncio.gather(*(ask(engine, random_prompt(9), 50, **each) for each in fields))
        for engine in (plain, drafting)
    ]
    assert [reply.token_ids for reply in actual] == [reply.token_ids for reply in expected]
    assert sum(len(reply.steps) for reply in actual) < 50 * len(actual)
    # Rejected drafts must not have reached the prefix cache.
    longer = random_prompt(9) + actual[1].token_ids
    reply = await ask(drafting, longer)
    assert reply.token_ids == (await ask(plain, longer)).token_ids
    assert reply.prompt.num_cached_tokens == 48
