"""Continuing the last message: the prompt, and the state that the parser starts in."""

import pytest

from enginebay.common.chat.messages import Chat, Message
from enginebay.common.chat.template import ChatTemplate
from enginebay.common.errors import InvalidRequest
from enginebay.common.parsing import REASONING_FORMATS, starts_in_reasoning
from enginebay.common.parsing.prefill import PrefilledParser, settled_prompt
from tests.common.chat.templates import REAL, TOKENS
from tests.common.chat.test_templates import CALLS, QUESTION
from tests.common.parsing.support import Result, collect, make_parser

THINKER = (
    "{% for m in messages %}[{{ m.role }}]{{ m.content.split('</think>')[-1] | trim }}[end]"
    "{% endfor %}{% if add_generation_prompt %}[assistant]<think>{% endif %}"
)


def continued(source, last):
    chat = Chat([QUESTION, last])
    return ChatTemplate(source, TOKENS).render_prompt(chat, continue_final_message=True)


@pytest.mark.parametrize(
    ("last", "ending", "prefill"),
    [
        (Message("assistant", "It is "), "[assistant]It is ", "It is "),
        (Message("assistant", reasoning="So"), "[assistant]<think>So", "So"),
        (Message("assistant", "<think>So"), "[assistant]<think>So", "So"),
        (Message("assistant", "<think>A</think>B"), "[assistant]<think>A</think>B", "A</think>B"),
        (Message("assistant"), "[assistant]<think>", ""),
        (Message("user", "And in"), "[user]And in", ""),
    ],
)
def test_the_prompt_ends_inside_the_last_message(last, ending, prefill):
    rendered = continued(THINKER, last)
    assert rendered.text.startswith("[user]Weather?") and rendered.text.endswith(ending)
    assert rendered.prefill == prefill


@pytest.mark.parametrize("name", REAL)
def test_a_real_template_continues_an_answer(name):
    assert continued(REAL[name], Message("assistant", "It is ")).text.endswith("It is ")


def test_variables_set_the_switches_too():
    template, messages = ChatTemplate(THINKER, TOKENS), [QUESTION, Message("assistant", "It")]
    assert template.render(Chat(messages, {"continue_final_message": True})).endswith("]It")
    assert template.render(Chat(messages, {"add_generation_prompt": False})).endswith("It[end]")
    with pytest.raises(InvalidRequest, match="true or false"):
        template.render(Chat(messages, {"continue_final_message": "no"}))


def test_a_message_with_calls_is_not_continued():
    with pytest.raises(InvalidRequest, match="send the calls' results"):
        continued(THINKER, Message("assistant", tool_calls=CALLS))


@pytest.mark.parametrize(
    ("prompt", "prefill", "output", "expected"),
    [
        ("", "It is", " <think>sunny", Result(" <think>sunny")),
        ("<think>", "So", " yes.</think>Yes.", Result("Yes.", " yes.")),
        ("", "<think>So</", "think></b>", Result("</b>")),
        ("", "1 <", " 2", Result(" 2")),
        ("", '<tool_call>{"name": "clock", "argu', 'ments": {}}', Result(calls=[("clock", {})])),
        (
            "",
            'Now <tool_call>{"name": "save", "arguments": {"text": "a',
            'b"}}</tool_call>',
            Result(calls=[("save", {"text": "ab"})]),
        ),
        ("", '<tool_call>{"name": "save", "arguments": {"text": "a', "b", Result("b")),
    ],
)
def test_only_what_the_model_added_is_reported(prompt, prefill, output, expected):
    for chunks in ([output], output):
        parsers = [make_parser("hermes", "think", prompt) for _ in range(2)]
        assert collect(PrefilledParser(*parsers, prefill), chunks) == expected


@pytest.mark.parametrize(
    ("prompt", "prefill", "is_open"),
    [("<think>", "So", True), ("", "It is", False), ("<think>", "So</think>A", False)],
)
def test_a_grammar_learns_whether_the_reasoning_is_still_open(prompt, prefill, is_open):
    think = REASONING_FORMATS["think"]
    assert starts_in_reasoning(think, settled_prompt(think, prompt, prefill)) == is_open
