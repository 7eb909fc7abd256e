"""The adapter over transformers' own parser."""

from types import SimpleNamespace

import pytest

from enginebay.common.parsing.response_template import ResponseTemplateParser
from tests.common.parsing.support import TOOLS, Result, collect

JSON_CALLS = {
    "open": "<act>",
    "close": "</act>",
    "content": "json",
    "repeats": True,
    "transform": {"type": "function", "function": "{content}"},
}
TAGGED_CALLS = {
    "open_pattern": r"<act (?P<name>\w+)>",
    "close": "</act>",
    "content": "xml-inline",
    "content_args": {"tag_pattern": r"<(?P<key>\w+)>(?P<value>.*?)</\1>"},
    "repeats": True,
    "transform": {"type": "function", "function": {"name": "{name}", "arguments": "{content}"}},
}
CALL = '<act>{"name": "forecast", "arguments": {"town": "Oslo"}}</act>'
OSLO = ("forecast", {"town": "Oslo"})


def parse(text, prompt="<bot>", tools=TOOLS, calls=JSON_CALLS):
    fields = {"thinking": {"open": "<hm>", "close": "</hm>"}, "tool_calls": calls, "content": {}}
    tokenizer = SimpleNamespace(response_template={"start_anchor": "<bot>", "fields": fields})
    whole, by_character = (
        collect(ResponseTemplateParser(tokenizer, prompt=prompt, tools=tools), chunks)
        for chunks in ([text], text)
    )
    assert whole == by_character
    return whole


def test_reasoning_content_and_calls():
    assert parse(f"<hm>Easy.</hm>\nSure.{CALL}\n{CALL}") == Result("Sure.", "Easy.", [OSLO, OSLO])
    assert parse("Easy.</hm>Yes.", prompt="<bot><hm>") == Result("Yes.", "Easy.")


def test_without_tools_markers_are_text():
    assert parse(CALL, tools=[]) == Result(CALL)


@pytest.mark.parametrize("bad", ["<act>{oops}</act>", '<act>{"a": 1}</act>', "<act>[]</act>"])
def test_a_bad_call_is_content_and_spares_the_next(bad):
    assert parse(f"Hm <{bad}{CALL}") == Result(f"Hm <{bad}", calls=[OSLO])


def test_a_cut_off_call_is_content():
    assert parse(CALL[:-12]) == Result(CALL[:-12])
    tagged = "<act forecast><days>3</days><town>Oslo</town></act>"
    assert parse(tagged, calls=TAGGED_CALLS).calls == [("forecast", {"days": 3, "town": "Oslo"})]
    assert parse(tagged[:-15], calls=TAGGED_CALLS) == Result(tagged[:-15])
