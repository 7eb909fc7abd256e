"""A Messages request's tools, of which some join the conversation only when it refers to them."""

import re
from typing import Annotated, Any

from msgspec import Meta, Struct

from ....common.chat.messages import Tool, function_tool
from ....common.chat.tool_prompts import announce_tools
from ....common.errors import InvalidRequest, Unsupported
from ..shared.body import convert, leave_out_hosted_tool

HOSTED = re.compile(r"(web_search|web_fetch|code_execution|tool_search_tool|advisor|wait)_\w{1,32}")


class ClientTool(Struct):
    name: Annotated[str, Meta(min_length=1)]
    input_schema: dict[str, Any]
    description: str | None = None
    strict: bool | None = None
    defer_loading: bool | None = None


class Toolbox:
    def __init__(self, tools: list[dict[str, Any]], chosen: str | None) -> None:
        self._defined: dict[str, Tool] = {}
        self.callable: dict[str, Tool] = {}
        # Anthropic's own search is left out, so nothing could find what waits for that one.
        can_defer = not any(str(tool.get("type")).startswith("tool_search") for tool in tools)
        for index, tool in enumerate(tools):
            own = self._define(tool, f"tools[{index}]")
            if own and not (can_defer and own.defer_loading and own.name != chosen):
                self.callable[own.name] = self._defined[own.name]
        self.listed = list(self.callable.values())

    def add(self, reference: dict[str, Any], field: str) -> str:
        """Make a tool callable, and return the text that tells the model so."""
        match reference:
            case {"type": "tool_definition", "definition": dict(tool)}:
                if (own := self._define(tool, field)) is None:
                    return ""
                name = own.name
            case {"tool_name": str(name)} | {"name": str(name)}:
                if name not in self._defined:  # Its server may have gone since this was said.
                    return f"The function {name} is not available."
                if name in self.callable:
                    return f"You can call the function {name}."
            case _:
                raise InvalidRequest(f"{field} must name one of the tools, or define one")
        self.callable[name] = self._defined[name]
        return announce_tools([self.callable[name]])

    def remove(self, name: str) -> str:
        self.callable.pop(name, None)
        return f"From here on, the function {name} is not available."

    def _define(self, tool: dict[str, Any], field: str) -> ClientTool | None:
        if HOSTED.fullmatch(kind := str(tool.get("type") or "custom")):
            leave_out_hosted_tool(kind)
            return None
        if kind != "custom":
            raise Unsupported(
                f"{field} is Anthropic's own tool {kind[:100]!r}, which this server does not "
                "have; leave it out, or define it with an input_schema"
            )
        own = convert(tool, ClientTool, field)
        self._defined[own.name] = function_tool(
            own.name, own.description, own.input_schema, own.strict
        )
        return own
