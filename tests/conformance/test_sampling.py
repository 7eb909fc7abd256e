import json
from collections import Counter

import pytest

from enginebay.common.config.engines import ENGINE_TABLE
from enginebay.common.engine import Feature
from tests.harness import Code, raw, refused

STORY = "Once upon a time"
ECHO = "the cat and the cat and the cat and"


def generate_ids(server, prompt, **fields):
    answer = server.predict(
        raw(prompt, **{"Tokens": 10, "Logprobs": 1, "IgnoreEOS": True} | fields)
    )
    return [entry["id"] for entry in answer.logprobs]


def is_refused(server, engine, feature, **fields):
    if feature in ENGINE_TABLE[engine].lacks:
        with refused(Code.INVALID_ARGUMENT, feature.value, engine):
            server.predict(raw(STORY, Tokens=1, **fields))
    return feature in ENGINE_TABLE[engine].lacks


def test_a_seed_repeats_and_zero_is_a_seed(smollm):
    usual = {"Temperature": 1.2, "TopK": 40, "TopP": 0.95, "Tokens": 8}
    first, again, other = (generate_ids(smollm, STORY, Seed=seed, **usual) for seed in (0, 0, 1))
    assert first == again != other


@pytest.mark.parametrize(
    ("feature", "fields", "warper", "value"),
    [
        (None, {"TopK": 3}, "TopKLogitsWarper", 3),
        (None, {"TopP": 0.1}, "TopPLogitsWarper", 0.1),
        (Feature.MIN_P, {"MinP": 0.4}, "MinPLogitsWarper", 0.4),
        (Feature.TYPICAL_P, {"TypicalP": 0.1}, "TypicalLogitsWarper", 0.1),
    ],
)
def test_a_filter_keeps_what_transformers_keeps(
    smollm, reference, engine, feature, fields, warper, value
):
    import transformers

    fields = fields | {"Temperature": 1.75, "Seed": 7}
    if is_refused(smollm, engine, feature, **fields):
        return
    token_ids = generate_ids(smollm, STORY, **fields)
    logits = reference.logits(reference.encode(STORY), token_ids)
    kept = getattr(transformers, warper)(value)(None, logits / 1.75).isfinite()
    assert all(row[token_id] for row, token_id in zip(kept, token_ids, strict=True))
    assert token_ids != logits.argmax(-1).tolist()


@pytest.mark.parametrize(
    ("feature", "fields"),
    [
        (None, {"Penalty": 1.75}),
        (Feature.REPETITION_WINDOW, {"Penalty": 1.75, "Repeat": 3}),
        (None, {"FrequencyPenalty": 2.0, "PresencePenalty": 0.5}),
        (None, {"PresencePenalty": 2.0, "FrequencyPenalty": 1.25}),
    ],
)
def test_penalties_change_the_greedy_choice_as_defined(smollm, reference, engine, feature, fields):
    if is_refused(smollm, engine, feature, **fields):
        return
    prompt_ids = reference.encode(ECHO)
    token_ids = generate_ids(smollm, ECHO, Tokens=12, **fields)
    logits = reference.logits(prompt_ids, token_ids)
    assert token_ids != logits.argmax(-1).tolist()
    for position, row in enumerate(logits.clone()):
        output = token_ids[:position]
        for seen in set((prompt_ids + output)[-fields.get("Repeat", 0) :]):
            row[seen] *= fields.get("Penalty", 1) ** (-1 if row[seen] > 0 else 1)
        for seen, count in Counter(output).items():
            row[seen] -= count * fields.get("FrequencyPenalty", 0) + fields.get(
                "PresencePenalty", 0
            )
        assert row.argmax() == token_ids[position]


def test_logit_bias_forces_and_bans(smollm, reference):
    (banana,) = reference.encode(" banana")
    assert (
        generate_ids(smollm, STORY, Tokens=2, LogitBias=json.dumps({banana: 100})) == [banana] * 2
    )
    best, second = reference.logits(reference.encode(STORY), [0])[0].topk(2).indices.tolist()
    assert generate_ids(smollm, STORY, Tokens=1, LogitBias=json.dumps({best: -100})) == [second]
