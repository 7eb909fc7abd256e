"""The way back in: calls and their results, rendered on the next turn."""

import json
import os
import re
from pathlib import Path

import pytest

from enginebay.common.chat.messages import Chat, Message, PastCall
from enginebay.common.chat.template import ChatTemplate
from enginebay.common.errors import InvalidRequest, LoadError
from tests.harness import WEATHER

FOLDER = os.environ.get("ENGINEBAY_TEST_TEMPLATES")
REAL_TEMPLATES = sorted(Path(FOLDER).glob("*.jinja")) if FOLDER else []
TOKENS = {"bos_token": "<s>", "eos_token": "</s>"}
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


@pytest.mark.parametrize("path", REAL_TEMPLATES, ids=lambda path: path.stem)
def test_a_real_template_shows_the_whole_history(path):
    calls = CALLS[:1] if path.stem in ("llama3_1", "gptoss") else CALLS  # One call a turn.
    opening = Message("developer", "Be brief."), Message("system", "Be kind.")
    prompt = render(path.read_text(), *opening, *second_turn(*calls), tools=[WEATHER])
    for text in ("Be brief.", "Be kind.", "Weather?", "result-0"):
        assert text in prompt
    assert all(json.loads(call.arguments)["city"] in prompt for call in calls)
    assert '\\"city\\"' not in prompt
    assert "{'city': " not in prompt.partition("Weather?")[2]


@pytest.mark.parametrize("path", REAL_TEMPLATES, ids=lambda path: path.stem)
@pytest.mark.parametrize("arguments", ["", "not JSON", "[1]"])
def test_a_real_template_survives_odd_arguments(path, arguments):
    turn = second_turn(PastCall("", "get_weather", arguments))
    assert "result-0" in render(path.read_text(), *turn, tools=[WEATHER])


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
        ("not loop.first", "system=A\n\nB;user=Q;"),
        ("true", "user=A\n\nB\n\nQ;"),
    ],
)
def test_system_messages_go_where_the_template_accepts_them(condition, expected):
    source = (
        "{% for m in messages %}{% if m.role == 'system' and " + condition + " %}"
        "{{ raise_exception('no') }}{% endif %}{{ m.role }}={{ m.content }};{% endfor %}"
    )
    messages = Message("developer", "A"), Message("user", "Q"), Message("system", "B")
    assert render(source, *messages) == expected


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
