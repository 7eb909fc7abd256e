"""Stop strings apply to the answer, at any chunking, and not to the reasoning before it."""

from types import SimpleNamespace

import pytest

from enginebay.backends import start_engine
from enginebay.common.chat.messages import Chat, Message
from enginebay.common.config.resolve import resolve
from enginebay.common.config.schema import ModelSpec
from enginebay.common.parsing import REASONING_FORMATS
from enginebay.common.parsing.response_template import ResponseAnswerStart
from enginebay.common.parsing.turn.answer_start import AnswerStart
from enginebay.common.pipeline.codec import Codec
from enginebay.common.pipeline.model import Model
from enginebay.common.pipeline.request import Request
from enginebay.common.text.stop import AnswerStopMatcher
from tests.harness import script

ANALYSIS = "<|channel|>analysis<|message|>END<|end|><|start|>assistant<|channel|>final<|message|>"
FIELDS = {
    "thinking": {"open": "<hm>", "close": "</hm>"},
    "tool_calls": {"open": "<act>", "close": "</act>", "content": "json"},
    "content": {},
}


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
        ("", "END", "Well. <hm>I write END last.</hm>Blue. ", "END"),
        ("", "END", "<hm>END</hm>EN<hm>D END</hm>Blue. ", "END"),
    ],
)
def test_where_it_fires_under_a_response_template(prompt, stop, kept, dropped):
    tokenizer = SimpleNamespace(response_template={"start_anchor": "<bot>", "fields": FIELDS})
    check(lambda: ResponseAnswerStart(tokenizer, f"<bot>{prompt}"), stop, kept, dropped)


def check(new_start, stop, kept, dropped):
    for chunks in ([kept + dropped], kept + dropped):
        stops = AnswerStopMatcher([stop], new_start(), tokens={"<|end|>"})
        text = "".join(stops.feed(chunk) for chunk in chunks if not stops.match)
        assert text + ("" if stops.match else stops.finish()) == kept
        assert stops.match == (stop if dropped else None)


@pytest.mark.long
async def test_a_checkpoints_response_template_reaches_its_stop_strings(tmp_path):
    from tests.tiny_models import CHAT_TEMPLATE, build_text_model, build_tokenizer

    folder = build_text_model(tmp_path)
    template = {"start_anchor": "assistant\n", "fields": FIELDS}
    build_tokenizer(response_template=template).save_pretrained(folder)
    # The table's reasoning format has other markers, and is not what parses the output.
    (tmp_path / "think.jinja").write_text("{# <think> #}" + CHAT_TEMPLATE)
    options = "tool_format:hf", f"chat_template:{tmp_path / 'think.jinja'}"
    config = resolve(ModelSpec(model=folder, options=options), "scripted")
    model = Model(config, Codec.load(config), await start_engine(config))
    chat = Chat([Message("user", script("<hm>END</hm>Blue. END more"))])
    outputs = [output async for output in model.generate(Request(prompt=chat, stop=["END"]))]
    assert "".join(output.text for output in outputs) == "<hm>END</hm>Blue. "
