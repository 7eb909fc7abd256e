"""Custom tools, whose input is one text. To the model, each is a function of one string."""

import re
from typing import Any, Literal

from msgspec import Struct

from ....common.chat.messages import PastCall, Tool, decode_arguments, function_tool
from ....common.constraints.schema.schemas import LARK, text_parameters
from ....common.text.json_input import decode_json

_OPENING = re.compile(r'\s*\{\s*"input"\s*:\s*"')
# Up to the closing quote, or to an escape or a surrogate pair that has not all come yet.
_WHOLE_CHARACTERS = re.compile(
    r"""(?: [^"\\\x00-\x1f]++ | \\["\\/bfnrt] | \\u (?![dD][89abAB]) [0-9a-fA-F]{4}
          | \\u[dD][89abAB][0-9a-fA-F]{2}
            (?: \\u[dD][c-fC-F][0-9a-fA-F]{2} | (?= [^\\] | \\[^u] | \\u(?![dD][c-fC-F]).. ) )
    )*+""",
    re.VERBOSE,
)


class TextFormat(Struct, tag="text"):
    pass


class GrammarFormat(Struct, tag="grammar"):
    syntax: Literal["lark", "regex"]
    definition: str


class CustomTool(Struct):
    description: str | None = None
    format: TextFormat | GrammarFormat | None = None

    def as_function(self, name: str) -> tuple[Tool, Tool]:
        """The function as the model is shown it, and as its calls are held to it."""
        about, restriction = "The tool's whole input, as plain text.", dict[str, Any]()
        if isinstance(self.format, GrammarFormat):
            syntax, definition = self.format.syntax, self.format.definition
            about += f" It must match this {syntax} grammar:\n{definition}"
            unanchored = re.sub(r"^\^|(?<!\\)\$\Z", "", definition)
            restriction = (
                {LARK: definition} if syntax == "lark" else {"pattern": f"^(?:{unanchored})$"}
            )
        return (
            function_tool(name, self.description, text_parameters({"description": about}), None),
            function_tool(name, None, text_parameters(restriction), bool(restriction)),
        )


def input_of(arguments: str) -> str:
    """The text in a call's arguments. Of a call that was cut, it is as much as was written."""
    if written := InputReader().feed(arguments):
        return written
    values = decode_arguments(PastCall("", "", arguments))
    match [values["input"]] if "input" in values else [*values.values()]:
        case [str(text)]:  # A model may give the one parameter a name of its own.
            return "" if text == arguments else text
    return arguments


class InputReader:
    """Turns pieces of `{"input": "..."}` into pieces of the text. Other JSON gives nothing."""

    def __init__(self) -> None:
        self._pending = ""
        self._is_inside = self._is_over = False
        self.num_chars = 0

    def feed(self, piece: str) -> str:
        if self._is_over:
            return ""
        self._pending += piece
        if not self._is_inside:
            if not (opening := _OPENING.match(self._pending)):
                self._is_over = self._pending.count('"') > 2
                return ""
            self._is_inside, self._pending = True, self._pending[opening.end() :]
        whole = _WHOLE_CHARACTERS.match(self._pending)
        assert whole
        self._pending = self._pending[whole.end() :]
        self._is_over = self._pending.startswith('"')
        text: str = decode_json(f'"{whole[0]}"')
        self.num_chars += len(text)
        return text
