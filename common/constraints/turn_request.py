"""Decides what a request needs constrained. The result is all that compiling its grammar needs."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from ..errors import InvalidRequest
from ..parsing import Formats, ToolFormat
from ..parsing.formats.syntax import for_prompt
from ..parsing.formats.tool_calls import GENERAL
from .request import Constraint, Mode, ToolChoice
from .schema.schemas import check_nesting
from .turn import Opening

_AUTO = ToolChoice()


@dataclass(frozen=True, slots=True)
class TurnRequest:
    """It is hashable, and holds nothing of the prompt's text, so it is the key of the cache."""

    opening: Opening
    constraint: Constraint | None
    tool_format: ToolFormat | None
    """None if tools play no part."""
    tools: str
    """A JSON object of each tool's name and parameters."""
    binding: frozenset[str]
    """The tools whose calls must fit their schemas. For the others, a grammar does its best."""
    mode: Mode
    parallel: bool

    @property
    def size(self) -> int:
        return len(self.tools) + len(self.constraint.source if self.constraint else "")


def request_turn(
    formats: Formats,
    constraint: Constraint | None = None,
    *,
    prompt: str | None = None,
    tools: Sequence[Mapping[str, Any]] = (),
    choice: ToolChoice = _AUTO,
    parallel_calls: bool = True,
    finishes_calls: bool = False,
) -> TurnRequest | None:
    """None if nothing needs constraining.

    With a `prompt`, constraints begin after the thinking block that it opens or allows.
    """
    functions = [tool.get("function", tool) for tool in tools]
    offered = _offered(functions, choice)
    tool_format = formats.tool if offered else None
    binding = [function["name"] for function in functions if function.get("strict")]
    if choice.mode in ("required", "named"):
        constraint, binding = None, list(offered)  # The turn is a call, so it has no answer.
    elif choice.mode == "none":
        tool_format = None if constraint else tool_format
        offered, binding = dict.fromkeys(offered), []
    elif constraint is None and parallel_calls and not (binding or finishes_calls):
        return None
    if binding and tool_format is None:
        raise InvalidRequest(
            "tool_choice and strict tools cannot be enforced, as this model's call syntax "
            "is not known; name it with the option tool_format:"
        )
    if constraint is None and tool_format is None:
        return None
    if tool_format:
        tool_format = for_prompt(tool_format, prompt or "")
        check_nesting(list(offered.values()), "a tool's schema")
    # Asked for calls in a syntax that it never learned, a model tries to go on with prose. The only
    # way on that the grammar leaves is another call, so it would repeat calls until its limit.
    is_untrained = tool_format is not None and tool_format.name == GENERAL
    is_single = choice.mode == "named" or (choice.mode == "required" and is_untrained)
    return TurnRequest(
        Opening() if prompt is None else Opening.of(formats.reasoning, formats.tool, prompt),
        constraint,
        tool_format,
        json.dumps(offered if tool_format else {}),
        frozenset(binding),
        choice.mode,
        parallel_calls and not is_single,
    )


def _offered(functions: Sequence[Mapping[str, Any]], choice: ToolChoice) -> dict[str, Any]:
    offered = {function.get("name", ""): function.get("parameters") for function in functions}
    if not all(name and isinstance(name, str) for name in offered):
        raise InvalidRequest("every tool needs a name")
    if choice.mode == "required" and not offered:
        raise InvalidRequest("tool_choice is required, but the request offers no tools")
    if choice.mode != "named":
        return offered
    if choice.name is None or choice.name not in offered:
        raise InvalidRequest(f"tool_choice names {choice.name!r}, which is not among the tools")
    return {choice.name: offered[choice.name]}
