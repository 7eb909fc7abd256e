"""Stop strings apply to the answer, at any chunking, and not to the reasoning before it."""

from types import SimpleNamespace

import pytest

from enginebay.common.parsing import REASONING_FORMATS
from enginebay.common.parsing.answer_start import AnswerStart
from enginebay.common.parsing.response_template import ResponseAnswerStart
from enginebay.common.text.stop import AnswerStopMatcher

ANALYSIS = "<|channel|>analysis<|message|>END<|end|><|start|>assistant<|channel|>final<|message|>"


@pytest.mark.parametrize(
    ("name", "prompt", "stop", "kept", "dropped"),
    [
        ("think", "", "END", "<think>I write END last.</think>Blue. ", "END more"),
        ("think", "<think>\n", "END", "END.</think>Blue. ", "END"),
        ("think", "", "END", "Blue. ", "END <think>"),
        ("think", "", "\n", "\n<think>a\nb</think>\n\nBlue.", "\nmore"),
        ("think", "", "<t>", "", "<t>Blue"),
        ("think", "", ">B", "<think>a</think>Blue", ""),
        ("think", "", "<|end|>", "<think>a", "<|end|>b</think>"),
        ("think", "", "END", "<think>Never closed, END", ""),
        ("harmony", "", "final", f"{ANALYSIS}The ", "final word"),
    ],
)
def test_where_a_stop_string_fires(name, prompt, stop, kept, dropped):
    check(lambda: AnswerStart(REASONING_FORMATS[name], prompt), stop, kept, dropped)


@pytest.mark.parametrize(
    ("prompt", "stop", "kept", "dropped"),
    [
        ("", "END", "<hm>I write END last.</hm>Blue. ", "END more"),
        ("<hm>", "END", "END.</hm>", "END"),
        ("<hm>a</hm>", "END", "Blue. ", "END"),
        ("", "\n", "\n<hm>a\nb</hm>\n\nBlue.", "\nmore"),
        ("", "\n", "", "\nBlue"),
        ("", "<h", "", "<his"),
        ("", "<h", "", "<h"),
        ("", "hm", "<hm></hm>Blue", ""),
        ("", ">B", "<hm>a < b</hm>Blue", ""),
        ("", "<|end|>", "<hm>a", "<|end|>b</hm>"),
        ("", "END", "<hm>Never closed, END</h", ""),
        ("", "END", "<hm>END</hm><act>", "END</act>"),
    ],
)
def test_where_it_fires_under_a_response_template(prompt, stop, kept, dropped):
    fields = {"thinking": {"open": "<hm>", "close": "</hm>"}, "content": {}}
    fields["tool_calls"] = {"open": "<act>", "close": "</act>", "content": "json"}
    tokenizer = SimpleNamespace(response_template={"start_anchor": "<bot>", "fields": fields})
    check(lambda: ResponseAnswerStart(tokenizer, f"<bot>{prompt}"), stop, kept, dropped)


def check(new_start, stop, kept, dropped):
    for chunks in ([kept + dropped], kept + dropped):
        stops = AnswerStopMatcher([stop], new_start(), tokens={"<|end|>"})
        text = "".join(stops.feed(chunk) for chunk in chunks if not stops.match)
        assert text + ("" if stops.match else stops.finish()) == kept
        assert stops.match == (stop if dropped else None)
