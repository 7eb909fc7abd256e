"""What a request may ask of the output."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

from ..errors import InvalidRequest
from ..json_types import is_dict

Mode = Literal["auto", "none", "required", "named"]

_MODES: dict[str, Mode] = {
    "": "auto",
    "auto": "auto",
    "none": "none",
    "required": "required",
    "any": "required",
}


@dataclass(frozen=True, slots=True)
class Constraint:
    kind: Literal["gbnf", "regex", "json_schema", "structural_tag"]
    source: str

    @classmethod
    def from_grammar(cls, text: str) -> "Constraint":
        """Reads LocalAI's Grammar field, which holds a JSON Schema or GBNF."""
        # No GBNF starts with a brace, so a broken schema gets an error about JSON.
        is_schema = text.lstrip().startswith(("{", "[")) or text.strip() in ("true", "false")
        return cls("json_schema" if is_schema else "gbnf", text)


@dataclass(frozen=True, slots=True)
class ToolChoice:
    mode: Mode = "auto"
    name: str | None = None

    @classmethod
    def parse(cls, value: str | Mapping[str, Any] | None) -> "ToolChoice":
        """Takes OpenAI's and Anthropic's spellings: bare, as JSON, or as JSON in a JSON string."""
        choice: Any = value
        for _ in range(2):
            if isinstance(choice, str) and choice.strip() not in _MODES:
                try:
                    choice = json.loads(choice)
                except (ValueError, RecursionError):
                    break
        if is_dict(choice):
            kind, function = choice.get("type"), choice.get("function")
            name = (function if is_dict(function) else choice).get("name")
            if kind in ("function", "tool") and name and isinstance(name, str):
                return cls("named", name)
            choice = kind or choice
        if choice is None:
            return cls()
        if isinstance(choice, str) and choice.strip() in _MODES:
            return cls(_MODES[choice.strip()])
        raise InvalidRequest(
            f"tool_choice {str(value)[:100]!r} is not understood; use auto, none, required or "
            '{"type": "function", "function": {"name": "..."}}'
        )
