"""The way back in: calls and their results, rendered on the next turn."""

import json
import re

import pytest

from enginebay.common.chat.messages import Chat, Message, PastCall
from enginebay.common.chat.template import ChatTemplate
from enginebay.common.errors import InvalidRequest, LoadError
from enginebay.common.parsing import TOOL_FORMATS
from tests.common.chat.templates import REAL, SOURCES, TOKENS, template, turns
from tests.harness import WEATHER

CALLS = (
    PastCall("call_one", "get_weather", '{"city": "Zürich"}'),
    PastCall("call_two", "get_weather", '{"city": "Lagos"}'),
)
QUESTION = Message("user", "Weather?")


def render(source, *messages, tools=()):
    return ChatTemplate(source, TOKENS).render(Chat(messages), tools)


def second_turn(*calls):
    results = [Message("tool", f"result-{i}", tool_call_id=c.id) for i, c in enumerate(calls)]
    return QUESTION, Message("assistant", tool_calls=calls, reasoning="Look it up."), *results


@pytest.mark.parametrize("name", REAL)
@pytest.mark.parametrize("arguments", ["", "not JSON", "[1]"])
def test_a_real_template_survives_odd_arguments(name, arguments):
    turn = second_turn(PastCall("", "get_weather", arguments))
    assert "result-0" in template(name).render(Chat(turn), [WEATHER])


def test_neighbours_of_one_role_are_merged_only_if_the_template_insists():
    chat = Chat([Message("user", "A"), Message("user", "B")])
    assert "<|user|>A\n\nB<|end|>" in template("user_and_assistant_in_turn").render(chat)
    assert "<|user|>A<|end|><|user|>B<|end|>" in template("no_tool_markup").render(chat)


@pytest.mark.parametrize("name", ["refuses_two_calls", "drops_the_second_call"])
def test_two_calls_become_consecutive_turns_each_with_its_result(name):
    question, calls, *results = second_turn(*CALLS)
    prompt = template(name).render(Chat([question, calls, *reversed(results)]))
    found = re.findall(r"assistant|(?<=\|)tool|Zürich|Lagos|result-\d", prompt)
    assert (
        " ".join(found) == "assistant Zürich tool result-0 assistant Lagos tool result-1 assistant"
    )


def test_deepseek_is_shown_its_tools_in_its_own_layout_and_syntax():
    chat = Chat([Message("system", "Be brief."), QUESTION])
    system = template("calls_but_no_tools").render(chat, [WEATHER]).partition("<|end|>")[0]
    assert system.startswith("<|system|>Be brief.\n\n## Tools\n")
    assert "### get_weather\nDescription: Get the current weather in a city.\n" in system
    assert "<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>function_name<｜tool▁sep｜>{" in system


def test_phi_4_mini_gets_its_tools_in_the_system_message():
    prompt = template("tools_in_the_system_message").render(Chat([QUESTION]), [WEATHER])
    listed = re.match(r"<\|system\|><\|tool\|>(.*)<\|/tool\|>", prompt)
    assert json.loads(listed[1]) == [WEATHER["function"]]


def test_a_tool_with_no_description_keeps_the_templates_own_layout():
    bare = {"type": "function", "function": {"name": "f", "parameters": {"properties": {"a": {}}}}}
    assert template("needs_descriptions").render(Chat([QUESTION]), [bare]).startswith("f: a string")


def test_past_calls_that_the_template_leaves_out_are_written_in_the_models_syntax():
    prompt = template("tools_but_no_calls").render(Chat(second_turn(*CALLS)), [WEATHER])
    calls = "[get_weather(city='Zürich'), get_weather(city='Lagos')]"
    assert f"<|tool_call_start|>{calls}<|tool_call_end|><|end|><|tool|>result-0" in prompt


def test_a_model_with_no_tool_markup_is_taught_the_general_format():
    plain = template("no_tool_markup")
    prompt = plain.render(Chat(second_turn(CALLS[0])), [WEATHER])
    assert json.dumps(WEATHER["function"]) in prompt.partition("<|end|>")[0]
    assert "</tool_call><|end|><|user|><tool_response>\nresult-0\n" in prompt
    assert "tool format general" in plain.formats.reasons[0]
    assert plain.render(Chat([QUESTION])) == "<|user|>Weather?<|end|><|assistant|>"


@pytest.mark.parametrize("name", TOOL_FORMATS)
def test_tools_and_past_calls_can_be_written_in_every_format(name):
    source = "{% for m in messages %}{{ m.content }}{% endfor %}<think:x>"
    named = ChatTemplate(source, TOKENS, tool_format=name)
    prompt = named.render(Chat(second_turn(*CALLS)), [WEATHER])
    assert all(text in prompt for text in ("Get the current weather", "Zürich", "Lagos"))
    assert ("<tool_calls:x>" in prompt) == name.startswith("hy_")


def each_call(expression):
    return (
        "{% for m in messages %}{{ m.content }}{{ m.tool_call_id }}|"
        "{% for c in m.tool_calls %}{{ " + expression + " }}|{% endfor %}{% endfor %}"
    )


@pytest.mark.parametrize(
    "expression",
    ["c.function.arguments | tojson", "'' + c.function.arguments", "c.function.arguments"],
)
def test_arguments_take_the_form_that_the_template_needs(expression):
    assert '|{"city": "Zürich"}|' in render(each_call(expression), *second_turn(*CALLS))


def test_a_template_with_no_place_for_calls_gets_them_as_text():
    source = "{% for m in messages %}{{ m.content }}{% endfor %}"
    assert '{"name": "get_weather", "arguments": {"city": "Lagos"}}' in render(
        source, *second_turn(*CALLS)
    )


@pytest.mark.parametrize(
    ("marker", "form"),
    [
        ("[TOOL_CALLS]", r"[a-z0-9]{9}"),
        ("<|tool_call_argument_begin|>", r"functions\.get_weather:\d"),
    ],
)
def test_ids_are_rewritten_alike_in_calls_and_results(marker, form):
    source = marker + each_call("'id=' + c.id + '|' + c.function.arguments")
    prompt = render(source, *second_turn(*CALLS))
    ids = re.findall(rf"id=({form})\|", prompt)
    assert len(set(ids)) == 2
    assert f"result-0{ids[0]}|result-1{ids[1]}|" in prompt
    own = PastCall(ids[1], "get_weather", "{}")
    assert f"id={ids[1]}|" in render(source, *second_turn(own))


@pytest.mark.parametrize(
    ("condition", "expected"),
    [
        ("false", "system=A;user=Q;system=B;"),
        ("not loop.first", "system=A;user=Q\n\n<system>\nB\n</system>;"),
        ("true", "user=A\n\nQ\n\n<system>\nB\n</system>;"),
    ],
)
def test_system_messages_go_where_the_template_accepts_them(condition, expected):
    source = (
        "{% for m in messages %}{% if m.role == 'system' and " + condition + " %}"
        "{{ raise_exception('no') }}{% endif %}{{ m.role }}={{ m.content }};{% endfor %}"
    )
    messages = Message("developer", "A"), Message("user", "Q"), Message("system", "B")
    assert render(source, *messages) == expected


HOISTS = turns(
    "{% if m.role != 'system' %}{{ m.content }}{% endif %}",
    before="{% for m in messages if m.role == 'system' %}{{ m.content }}{% endfor %}",
)


@pytest.mark.parametrize("source", [HOISTS, *SOURCES.values()], ids=["hoists", *SOURCES])
def test_a_late_system_message_leaves_what_came_before_it_alone(source):
    question, calls, *results = second_turn(*CALLS)
    start, late = [Message("system", "Be brief."), question], Message("system", "It is late.")
    answered = [Message("assistant", "Sunny."), Message("user", "Thanks.")]
    for before, after in (([calls, *results], []), (answered, []), (answered[:1], answered[1:])):
        prompt = render(source, *start, *before, late, *after, tools=[WEATHER])
        kept = before[-1].text
        head, _, tail = prompt.partition(kept)
        assert head == render(source, *start, *before, *after, tools=[WEATHER]).partition(kept)[0]
        assert late.text in tail


@pytest.mark.parametrize(
    ("asked", "given"),
    [("high", "xhigh"), ("max", "xhigh"), ("minimal", "low"), ("medium", "medium")],
)
def test_an_effort_that_the_template_refuses_becomes_the_nearest(asked, given):
    picky = (
        "{% if reasoning_effort | default('low') not in ('low', 'medium', 'xhigh') %}"
        "{{ raise_exception('no') }}{% endif %}"
    )
    chat = Chat([QUESTION], {"reasoning_effort": asked})
    for check, expected in ((picky, given), ("", asked)):
        source = turns(before=check + "{{ reasoning_effort }}")
        assert ChatTemplate(source, TOKENS).render(chat).startswith(f"{expected}<|user|>")


def test_documents_are_refused_by_a_template_that_would_drop_them():
    with pytest.raises(InvalidRequest, match="no place for documents"):
        template("no_tool_markup").render(Chat([QUESTION], {"documents": [{"text": "A"}]}))


def test_a_clients_variables_are_only_variables():
    source = (
        "{{ bos_token }}{{ messages[0].content }} {{ tools }} {{ chat_template }} {{ thinking }}"
    )
    variables = {"messages": [], "tools": 1, "bos_token": "x", "chat_template": "{{ 1 + 1 }}"}
    chat = Chat([Message("user", "{{ 2 * 3 }}")], variables | {"enable_thinking": False})
    prompt = ChatTemplate(source, TOKENS).render(chat)
    assert prompt == "<s>{{ 2 * 3 }} None {{ 1 + 1 }} False"


def test_a_template_that_raises_is_the_callers_error():
    with pytest.raises(InvalidRequest, match="roles must alternate"):
        render("{{ raise_exception('roles must alternate') }}", QUESTION)


def test_a_broken_template_fails_the_load():
    with pytest.raises(LoadError, match="line 2"):
        ChatTemplate("\n{% if %}", TOKENS)
