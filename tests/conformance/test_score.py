"""Score gives transformers' own log-probabilities, and computes the prompt once."""

import re
import secrets

import pytest

from enginebay.services.localai import backend_pb2 as pb
from tests.harness import Code, refused

LONG_CANDIDATE = (
    " a city that lies on the river Seine, and that has been its capital for centuries."
)


def score(server, prompt, candidates, **fields):
    request = pb.ScoreRequest(prompt=prompt, candidates=candidates, **fields)
    return server.call("Score", request).candidates


def logprobs(reference, before, after):
    rows = reference.logits(before, after).log_softmax(dim=-1)
    return [row[token_id].item() for row, token_id in zip(rows, after, strict=True)]


def test_each_candidate_has_the_models_own_logprobs(smollm, reference):
    prompt = "Everyone who has been to Europe knows very well that the capital of France is"
    candidates = [" Paris", " Berlin, I think", LONG_CANDIDATE, " Paris"]
    for _ in ("cold", "with every candidate in the prefix cache"):
        results = score(
            smollm, prompt, candidates, include_token_logprobs=True, length_normalize=True
        )
        for candidate, result in zip(candidates, results, strict=True):
            expected = logprobs(reference, reference.encode(prompt), reference.encode(candidate))
            assert [token.log_prob for token in result.tokens] == pytest.approx(expected, abs=1e-3)
            assert "".join(token.token for token in result.tokens) == candidate
            assert result.num_tokens == len(expected)
            assert result.log_prob == pytest.approx(sum(expected), abs=5e-3)
            mean = result.log_prob / len(expected)
            assert result.length_normalized_log_prob == pytest.approx(mean)


@pytest.mark.parametrize(
    ("prompt", "candidate", "before", "after"),
    [("The capital is ", "Paris", "The capital is", " Paris"), ("T", "he", "T", "he")],
    ids=["a token spans the join", "it would swallow the prompt"],
)
def test_the_join(smollm, reference, prompt, candidate, before, after):
    (result,) = score(smollm, prompt, [candidate])
    expected = logprobs(reference, reference.encode(before), reference.encode(after))
    assert result.log_prob == pytest.approx(sum(expected), abs=1e-3)
    assert (result.num_tokens, result.length_normalized_log_prob) == (len(expected), 0)
    assert not result.tokens


def test_an_empty_candidate_scores_zero(smollm):
    empty, other = score(smollm, "One, two,", ["", " three"], length_normalize=True)
    assert empty == pb.CandidateScore()
    assert other.log_prob < 0


def test_the_prompt_is_computed_once(smollm, reference):
    prompt = f"{secrets.token_hex(4)}: " + "The quick brown fox jumps over the lazy dog. " * 27
    prompt += "It is"
    candidates = ["", " red", " brown", " green", " quick", " lazy", " asleep"]
    score(smollm, prompt, candidates)
    line = [line for line in smollm.log.splitlines() if " score " in line][-1]
    total, cached = (int(re.search(rf"{k}_tokens=(\d+)", line)[1]) for k in ("prompt", "cached"))
    length = len(reference.encode(prompt))
    assert total == 6 * (length + 1)
    # Caches hold whole blocks, of at most 128 tokens.
    assert 5 * ((length - 1) // 128 * 128) <= cached <= 5 * length


@pytest.mark.parametrize(
    ("prompt", "candidates", "words"),
    [
        ("Hello", [], "no candidates"),
        ("", ["Hello"], "prompt is empty"),
        ("Hello", [" you", " there" * 600], "context"),
        ("Hello", ["a" * 4_000_000], "max_text_chars"),
        ("Hello", [""] * 65_537, "max_documents"),
    ],
    ids=["no candidates", "no prompt", "too long", "over the limit", "too many"],
)
def test_bad_input_is_refused(smollm, prompt, candidates, words):
    with refused(Code.INVALID_ARGUMENT, words):
        score(smollm, prompt, candidates)
