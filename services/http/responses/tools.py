"""A Responses request's tools, as the function tools that chat templates know."""

import re
from collections.abc import Iterator
from typing import Annotated, Any

from msgspec import Meta, Struct

from ....common.chat.messages import Tool, function_tool
from ....common.chat.tool_prompts import announce_tools
from ....common.constraints import ToolChoice
from ....common.errors import InvalidRequest, Unsupported
from ..shared.body import convert, leave_out_hosted_tool
from .custom import CustomTool

Name = Annotated[str, Meta(min_length=1, max_length=1024)]
SEARCH = "tool_search"
"""The type of a client's own search for tools, and the name that the model calls it by."""
MAX_UPDATED = 200_000
"""Each update goes through all tools, so the product of the two counts needs a bound."""
HOSTED = re.compile(
    r"web_search\w{0,32}|file_search|code_interpreter|image_generation|mcp|tool_search|clock"
    r"|programmatic_tool_calling|video_read"
)


class Function(Struct):
    name: Name
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None


class Namespace(Struct):
    name: Name
    tools: list[dict[str, Any]]


class Entry(Struct):
    definition: dict[str, Any] | None = None
    reference: dict[str, Any] | None = None


class ToolUpdate(Struct):
    add: list[Entry] = []
    remove: list[dict[str, Any]] = []
    replace: list[Entry] | None = None


def flat_name(namespace: str | None, name: str) -> str:
    """What the model calls a function. Templates have no namespaces."""
    return f"{namespace}__{name}" if namespace else name


class Toolbox:
    def __init__(self, tools: list[dict[str, Any]]) -> None:
        self._tools: dict[str, Tool] = {}
        self._withdrawn: dict[str, Tool] = {}
        self._listed: dict[str, Tool] = {}
        self._namespaced: dict[str, dict[str, str]] = {}
        self._types: dict[str, str] = {}
        self._num_updated = 0
        self.add(tools, "tools")

    def add(self, tools: list[dict[str, Any]], field: str, *, is_late: bool = False) -> str:
        """Tools that come late are not listed at the top. The text that is returned has them."""
        shown: dict[str, Tool] = {}
        for place, namespace, tool in _flatten(tools, field):
            if _is_hosted(tool):
                leave_out_hosted_tool(tool["type"])
                continue
            name, description = self._define(tool, place, namespace)
            if name in shown:
                raise InvalidRequest(f"{place} repeats the name {name!r}; give each tool its own")
            shown[name] = description
        if is_late and self._listed:  # With none listed, a template would not say how to call.
            return announce_tools(list(shown.values())) if shown else ""
        self._listed |= shown
        return ""

    def update(self, update: ToolUpdate, field: str, *, is_late: bool) -> str:
        """Returns the text that tells the model. A tool that leaves stays listed, for the cache."""
        self._num_updated += len(self._types)
        if self._num_updated > MAX_UPDATED:
            raise InvalidRequest(f"{field} is one change of tools too many; merge the changes")
        before, entries = dict(self._tools), update.replace or update.add
        leaving = self._select(update.remove) if update.replace is None else before
        self._withdrawn |= {name: self._tools.pop(name) for name in leaving if name in before}
        restored = self._select([entry.reference for entry in entries if entry.reference])
        self._tools |= {n: self._withdrawn[n] for n in restored if n not in self._tools}
        text = self.add([e.definition for e in entries if e.definition], field, is_late=is_late)
        lines = [
            *(
                f"From here on, the function {n} is not available."
                for n in before
                if n not in self._tools
            ),
            *(f"You can call the function {name}." for name in restored if name not in before),
        ]
        return "\n".join([*lines, text]).strip()

    def choose(self, choice: str | dict[str, Any]) -> tuple[list[Tool], list[Tool], ToolChoice]:
        """The tools that may be called, those that the template lists, and the choice."""
        tools, listed = list(self._tools.values()), list(self._listed.values())
        match choice:
            case {"type": "allowed_tools", "mode": str(mode), "tools": list(allowed)}:
                own = (tool for tool in allowed if not _is_hosted(tool))
                names = dict.fromkeys(map(self._find, own))
                listed = [self._listed[name] for name in names if name in self._listed]
                return [self._tools[name] for name in names], listed, ToolChoice.parse(mode)
            case dict():
                return tools, listed, ToolChoice("named", self._find(choice))
        return tools, listed, ToolChoice.parse(choice)

    def name_fields(self, called: str) -> dict[str, str]:
        """How a call's item names the tool that the model called."""
        return self._namespaced.get(called) or {"name": called}

    def type_of(self, called: str) -> str:
        """A model may also call a function that was never offered."""
        return self._types.get(called, "function")

    def _define(self, tool: dict[str, Any], field: str, namespace: str | None) -> tuple[str, Tool]:
        """The tool's name for the model, and what the model is shown of it."""
        if (kind := tool.get("type")) not in ("function", "custom", SEARCH):
            raise Unsupported(
                f"{field} has the type {str(kind)[:100]!r}, which this server does not have; "
                "leave it out, or offer it as a tool of type 'function' or 'custom'"
            )
        own = convert(tool | {"name": SEARCH} if kind == SEARCH else tool, Function, field)
        name = flat_name(namespace, own.name)
        self._types[name] = kind
        if namespace:
            self._namespaced[name] = {"name": own.name, "namespace": namespace}
        if kind == "custom":
            shown, self._tools[name] = convert(tool, CustomTool, field).as_function(name)
            return name, shown
        self._tools[name] = function_tool(name, own.description, own.parameters, own.strict)
        return name, self._tools[name]

    def _select(self, references: list[dict[str, Any]]) -> list[str]:
        """The known tools that these refer to. One to a hosted or unknown tool selects nothing."""
        names, namespaces = set[str](), set[str]()
        for reference in references:
            match reference:
                case {"type": "namespace", "name": str(namespace)}:
                    namespaces.add(namespace)
                case {"type": "function" | "custom", "name": str(name)}:
                    names.add(flat_name(reference.get("namespace"), name))
                case {"type": "tool_search"}:
                    names.add(SEARCH)
        return [
            n
            for n in self._types
            if n in names or self.name_fields(n).get("namespace") in namespaces
        ]

    def _find(self, reference: Any) -> str:
        match reference:
            case {"type": "function" | "custom", "name": str(name)}:
                if (name := flat_name(reference.get("namespace"), name)) in self._tools:
                    return name
                raise InvalidRequest(
                    f"tool_choice names {name[:200]!r}, which is not among the tools"
                )
            case {"type": str(kind)} if _is_hosted(reference):
                raise Unsupported(
                    f"tool_choice forces the hosted tool {kind!r}, and this server runs none; "
                    "offer it as a tool of type 'function', and run it yourself"
                )
        raise InvalidRequest(f"tool_choice must name a function or custom tool: {reference!s:.200}")


def _is_hosted(tool: Any) -> bool:
    match tool:
        case {"type": "tool_search", "execution": "client"}:
            return False
        case {"type": str(kind)}:
            return bool(HOSTED.fullmatch(kind))
    return False


def _flatten(
    tools: list[dict[str, Any]], field: str
) -> Iterator[tuple[str, str | None, dict[str, Any]]]:
    """Each tool, after its place in the body and its namespace."""
    for index, tool in enumerate(tools):
        place = f"{field}[{index}]"
        if tool.get("type") == "namespace":
            namespace = convert(tool, Namespace, place)
            for position, member in enumerate(namespace.tools):
                yield f"{place}.tools[{position}]", namespace.name, member
        else:
            yield place, None, tool
