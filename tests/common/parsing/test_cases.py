"""The labelled cases: at every chunking, cut at every position, and with a marker deleted."""

import re

import pytest

from tests.common.parsing.support import CASES, SLIPS, random_chunks, run_case

pytestmark = pytest.mark.parametrize("case", CASES + SLIPS, ids=lambda case: case["id"])


def expected_calls(case):
    return [(call["name"], call["arguments"]) for call in case["expect"]["tool_calls"]]


def test_answer(case):
    result = run_case(case, [case["output"]])
    assert result.content.strip() == case["expect"]["content"]
    assert result.reasoning.strip() == case["expect"]["reasoning"]
    assert result.calls == expected_calls(case)
    assert len(set(result.ids)) == len(result.ids)


def test_chunking_never_changes_the_result(case):
    text = case["output"]
    whole = run_case(case, [text])
    chunkings = [text, *([text[:cut], text[cut:]] for cut in range(len(text)))]
    for chunks in chunkings + [random_chunks(text, seed) for seed in range(5)]:
        assert run_case(case, chunks) == whole


def test_a_cut_keeps_the_calls_before_it_and_invents_none(case):
    text, calls, num_whole = case["output"], expected_calls(case), 0
    for cut in range(len(text) + 1):
        result = run_case(case, [text[:cut]], "length" if case in SLIPS else None)
        assert result.calls == calls[: len(result.calls)]
        assert len(result.calls) >= num_whole
        num_whole = len(result.calls)
        if not result.calls and not case["reasoning_parser"]:
            assert result.content == text[:cut]


def test_a_deleted_marker_is_read_alike_at_any_chunking(case):
    text = case["output"]
    for marker in re.finditer(r"<[^<>]+>|\[/?[A-Z_]+\]", text):
        damaged = text[: marker.start()] + text[marker.end() :]
        assert run_case(case, [damaged]) == run_case(case, damaged)
