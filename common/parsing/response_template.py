"""Parses output by the checkpoint's own `response_template`, for models that our table lacks."""

import json
import re
from collections.abc import Mapping, Sequence
from importlib import import_module
from typing import Any

from ..json_types import is_list
from . import Content, Event, Reasoning
from .arguments.json_values import encodable, is_object
from .stream.sink import EventSink

_CALLS = "tool_calls"
_BETWEEN = "between_fields"
_REASONING_FIELDS = ("thinking", "reasoning", "reasoning_content")


def _new_parser(template: dict[str, Any], prompt: str, tools: Any = None) -> Any:
    parsing: Any = import_module("transformers.utils.chat_parsing")  # It takes a second.
    return parsing.ResponseParser(template, prefix=prompt, tools=tools)


class ResponseTemplateParser:
    """Like `OutputParser`, except that a call is sent whole, when it closes.

    transformers raises on a bad call, and loses the events of that chunk with it. So it is fed one
    character at a time, and the text that no event has accounted for becomes content.
    """

    def __init__(
        self, hf_tokenizer: Any, *, prompt: str, tools: Sequence[Mapping[str, Any]]
    ) -> None:
        template = hf_tokenizer.response_template
        self._template = template if tools else _without_calls(template)
        self._tools = [dict(tool) for tool in tools]
        self._output = EventSink()
        self._unaccounted: list[str] = []
        try:
            self._parser = self._new_parser(prompt)
        except ValueError:  # the prompt ends in something that reads as a bad call
            self._parser = self._new_parser("")

    def feed(self, text: str) -> list[Event]:
        for char in text:
            self._unaccounted.append(char)
            try:
                self._handle(self._parser.feed(char))
            except Exception:  # a template's content readers may raise anything
                self._give_up()
        return _merged(self._output.take())

    def finish(self, reason: str | None = None) -> list[Event]:
        try:
            self._handle(self._parser.finalize()[1], at_end=True)
        except Exception:
            self._give_up()
        self._output.content.finish()
        return _merged(self._output.take())

    def _new_parser(self, prompt: str) -> Any:
        return _new_parser(self._template, prompt, self._tools)

    def _give_up(self) -> None:
        self._output.content.write("".join(self._unaccounted))
        self._unaccounted.clear()
        self._parser = self._new_parser("")

    def _handle(self, events: list[dict[str, Any]], at_end: bool = False) -> None:
        output = self._output
        for event in events:
            if event["field"] == _CALLS:
                if event["type"] == "region_close":
                    if at_end and self._is_cut_off():
                        raise ValueError("the call was cut off")
                    self._send_calls(event["value"])
                    self._unaccounted.clear()
            elif event["type"] == "region_chunk":
                is_reasoning = event["field"] in _REASONING_FIELDS
                (output.reasoning if is_reasoning else output.content).write(event["text"])
                self._unaccounted[:] = "".join(self._unaccounted).partition(event["text"])[2]
            elif event["field"] in _REASONING_FIELDS:
                output.content.frame()

    def _is_cut_off(self) -> bool:
        """transformers closes an open region at the end. Only JSON would then fail by itself."""
        field, text = self._template["fields"][_CALLS], "".join(self._unaccounted)
        if field.get("content") == "json":
            return False
        if "close_pattern" in field:
            return not re.search(field["close_pattern"], text, re.DOTALL)
        closers = field.get("close", "")
        return not text.endswith(closers if isinstance(closers, str) else tuple(closers))

    def _send_calls(self, value: Any) -> None:
        calls: list[tuple[str, Any, str]] = []
        for call in value if is_list(value) else [value]:
            function = call.get("function", call)
            name, arguments = function["name"], function.get("arguments") or "{}"
            if not isinstance(arguments, str):
                arguments = json.dumps(arguments, ensure_ascii=False)
            if not (name and name.isprintable() and is_object(arguments)):
                raise ValueError("the call is not valid")
            calls.append((name, call.get("id"), encodable(arguments)))
        if not calls:
            raise ValueError("the region holds no call")
        for name, call_id, arguments in calls:
            self._output.start_call(name, call_id if isinstance(call_id, str) else None)
            self._output.arguments.append(arguments)
            self._output.end_call()


class ResponseAnswerStart:
    """Like `AnswerStart`, for reasoning whose markers only the `response_template` knows.

    Such reasoning may also begin after the answer has, so all of the output is followed.
    """

    def __init__(self, hf_tokenizer: Any, prompt: str) -> None:
        self._template = _without_calls(hf_tokenizer.response_template)
        fields: dict[str, Any] = self._template["fields"]
        if all({"open", "open_pattern"} & field.keys() for field in fields.values()):
            fields[_BETWEEN] = {}  # Or the parser would say nothing of text outside the fields.
        try:
            self._parser = _new_parser(self._template, prompt)
        except ValueError:  # a field in the prompt cannot be read
            self._parser = _new_parser(self._template, "")
        self._undecided = ""
        self._has_reasoned = self._in_answer = False
        self.is_found = False

    def split(self, text: str) -> list[str]:
        """Runs of reasoning and of answer, in turn. What is still undecided comes out later."""
        runs: list[str] = []
        for character in text:
            self._undecided += character
            events: list[dict[str, Any]] = []
            try:
                events = self._parser.feed(character)
            except Exception:  # a template's content readers may raise anything
                self._parser = _new_parser(self._template, "")
            for event in events:
                runs += self._take(event)
        return runs

    def finish(self) -> tuple[str, str]:
        rest, self._undecided = self._undecided, ""
        return (rest, "") if self._has_reasoned and not self._in_answer else ("", rest)

    def _take(self, event: dict[str, Any]) -> tuple[str, str]:
        """The undecided text that this event shows to be reasoning, and then answer."""
        if event["field"] in _REASONING_FIELDS:
            self._in_answer = False
        if event["type"] != "region_chunk":
            return "", ""
        before, chunk, after = self._undecided.rpartition(event["text"])
        if event["field"] in _REASONING_FIELDS:
            self._has_reasoned, self._undecided = True, after
            return before + chunk, ""
        if self._in_answer:
            self._undecided = after
            return "", before + chunk
        if not chunk.strip() or event["field"] == _BETWEEN:
            return "", ""
        self._in_answer = self.is_found = True
        self._undecided = after
        return (before, chunk) if self._has_reasoned or before.strip() else ("", before + chunk)


def _without_calls(template: dict[str, Any]) -> dict[str, Any]:
    return template | {"fields": {k: v for k, v in template["fields"].items() if k != _CALLS}}


def _merged(events: list[Event]) -> list[Event]:
    merged: list[Event] = []
    for event in events:
        last = merged[-1] if merged else None
        if isinstance(event, Content | Reasoning) and isinstance(last, type(event)):
            last.text += event.text
        else:
            merged.append(event)
    return merged
