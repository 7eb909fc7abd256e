"""The tools on offer, and the repairs to a call's arguments that their schemas make plain."""

import json
import re
from collections.abc import Mapping, Sequence
from typing import Any

from ...json_types import is_dict
from ..stream.scanner import MAX_WORD, Sink
from .json_values import encodable, loads
from .literals import POSITIONAL, python_to_json
from .schema import Parameters, type_of

NAME = re.compile(r"\w[\w.:/-]*")
_FIRST_KEY = re.compile(r'\s*\{\s*("(?:[^"\\]|\\.)*")')


class Tools:
    def __init__(self, tools: Sequence[Mapping[str, Any]]) -> None:
        functions = [tool.get("function", tool) for tool in tools]
        self.parameters = {
            function["name"]: Parameters(function.get("parameters"))
            for function in functions
            if is_dict(function) and isinstance(function.get("name"), str)
        }
        # A name with a space, say, cannot be told from prose, except by knowing it.
        odd = (name for name in self.parameters if name and not NAME.fullmatch(name))
        self.odd_names: list[str] = sorted(odd, key=len, reverse=True)

    def parameters_of(self, name: str) -> Parameters:
        return self.parameters.get(name) or Parameters(None)

    def only_one_taking(self, arguments: Mapping[str, Any]) -> str | None:
        names = [
            name
            for name, parameters in self.parameters.items()
            if parameters.required <= arguments.keys() <= parameters.declared.keys()
        ]
        return names[0] if len(names) == 1 else None


class ArgumentWriter:
    """Passes on a call's JSON once its first key shows that it will need no repair."""

    def __init__(self, sink: Sink) -> None:
        self._sink = sink
        self._parts: list[str] = []
        self._parameters: Parameters | None = None
        self._is_passing = False
        self._is_undecided = False

    @property
    def text(self) -> str:
        return "".join(self._parts)

    def begin(self, parameters: Parameters) -> None:
        self._parameters, self._is_undecided = parameters, True
        self._decide(parameters)

    def write(self, text: str) -> None:
        self._parts.append(text)
        if self._is_passing:
            self._sink(text)
        elif self._is_undecided and self._parameters:
            self._decide(self._parameters)

    def finish(self) -> bool:
        """Sends what was held back, repaired. Returns whether the arguments are a JSON object."""
        if (arguments := decode_object(self.text)) is None or self._parameters is None:
            return False
        if self._is_passing:
            return True
        if (repaired := _repair(arguments, self._parameters)) is None:
            return False
        is_changed = repaired is not arguments
        self._sink(encodable(json.dumps(repaired, ensure_ascii=False)) if is_changed else self.text)
        return True

    def abandon(self) -> None:
        if self._is_undecided:
            self._sink(self.text)

    def _decide(self, parameters: Parameters) -> None:
        text = self.text
        found = _FIRST_KEY.match(text)
        self._is_undecided = not found and len(text) < MAX_WORD
        if found and (key := decode_object(f"{{{found[1]}: 0}}")):
            self._is_passing = not _is_suspect(next(iter(key)), parameters)
        if self._is_passing:
            self._sink(text)


def decode_object(text: str) -> dict[str, Any] | None:
    try:
        value = loads(text)
    except ValueError:
        return None
    return value if is_dict(value) else None


def _is_suspect(key: str, parameters: Parameters) -> bool:
    return key.startswith(POSITIONAL) or (parameters.is_closed and key not in parameters.declared)


def _repair(arguments: dict[str, Any], parameters: Parameters) -> dict[str, Any] | None:
    if any(key.startswith(POSITIONAL) for key in arguments):
        return _name_positional_values(arguments, parameters)
    if len(arguments) != 1 or not _is_suspect(key := next(iter(arguments)), parameters):
        return arguments
    # The model may have put all the arguments inside one parameter of its own.
    inner = arguments[key]
    if isinstance(inner, str):
        inner = decode_object(inner) or decode_object(python_to_json(inner) or "")
    if not is_dict(inner) or not (inner or not parameters.required):
        return arguments
    return inner if inner.keys() <= parameters.declared.keys() else arguments


def _name_positional_values(
    arguments: dict[str, Any], parameters: Parameters
) -> dict[str, Any] | None:
    """A value gets the one free parameter of its type. Order says nothing: LocalAI sorts keys."""
    named: dict[str, Any] = {}
    for key, value in arguments.items():
        if key.startswith(POSITIONAL):
            free = [
                name
                for name in parameters.declared
                if name not in arguments and type_of(value) in parameters.types_of(name)
            ]
            free = [name for name in free if name in parameters.required] or free
            if len(free) != 1 or free[0] in named:
                return None
            key = free[0]
        named[key] = value
    return named
