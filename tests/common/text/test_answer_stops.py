"""Stop strings apply to the answer, at any chunking, and not to the reasoning before it."""

import pytest

from enginebay.common.parsing import REASONING_FORMATS
from enginebay.common.parsing.answer_start import AnswerStart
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
    for chunks in ([kept + dropped], kept + dropped):
        start = AnswerStart(REASONING_FORMATS[name], prompt)
        stops = AnswerStopMatcher([stop], start, tokens={"<|end|>"})
        text = "".join(stops.feed(chunk) for chunk in chunks if not stops.match)
        assert text + ("" if stops.match else stops.finish()) == kept
        assert stops.match == (stop if dropped else None)
