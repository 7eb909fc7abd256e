"""A Responses request's tools, as the function tools that chat templates know."""

from typing import Annotated, Any

from msgspec import Meta, Struct

from ....common.chat.messages import Tool, function_tool
from ....common.constraints import ToolChoice
from ....common.errors import InvalidRequest, Unsupported
from ..body import convert

Name = Annotated[str, Meta(min_length=1, max_length=1024)]


class Function(Struct):
    name: Name
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None


class Namespace(Struct):
    name: Name
    tools: list[dict[str, Any]]


def flat_name(namespace: str | None, name: str) -> str:
    """What the model calls a function. Templates have no namespaces."""
    return f"{namespace}__{name}" if namespace else name


class Toolbox:
    def __init__(self, tools: list[dict[str, Any]], choice: str | dict[str, Any]) -> None:
        self._tools: dict[str, Tool] = {}
        self._namespaced: dict[str, dict[str, str]] = {}
        for index, tool in enumerate(tools):
            field = f"tools[{index}]"
            if tool.get("type") == "namespace":
                namespace = convert(tool, Namespace, field)
                for position, member in enumerate(namespace.tools):
                    self._add(member, f"{field}.tools[{position}]", namespace.name)
            else:
                self._add(tool, field, None)
        self.tools, self.choice = self._choose(choice)

    def name_fields(self, called: str) -> dict[str, str]:
        """How a `function_call` item names the function that the model called."""
        return self._namespaced.get(called) or {"name": called}

    def _add(self, tool: dict[str, Any], field: str, namespace: str | None) -> None:
        if (kind := tool.get("type")) != "function":
            raise Unsupported(
                f"{field} has the type {str(kind)[:100]!r}, and this server has no hosted or "
                "custom tools; leave it out, or offer it as a tool of type 'function'"
            )
        own = convert(tool, Function, field)
        name = flat_name(namespace, own.name)
        if name in self._tools:
            raise InvalidRequest(f"{field} repeats the name {name!r}; give each tool its own")
        self._tools[name] = function_tool(name, own.description, own.parameters, own.strict)
        if namespace:
            self._namespaced[name] = {"name": own.name, "namespace": namespace}

    def _choose(self, choice: str | dict[str, Any]) -> tuple[list[Tool], ToolChoice]:
        tools = list(self._tools.values())
        match choice:
            case {"type": "allowed_tools", "mode": str(mode), "tools": list(allowed)}:
                names = dict.fromkeys(map(self._find, allowed))
                return [self._tools[name] for name in names], ToolChoice.parse(mode)
            case dict():
                return tools, ToolChoice("named", self._find(choice))
        return tools, ToolChoice.parse(choice)

    def _find(self, reference: Any) -> str:
        match reference:
            case {"type": "function", "name": str(name)}:
                if (name := flat_name(reference.get("namespace"), name)) in self._tools:
                    return name
        raise InvalidRequest(
            f"tool_choice names {str(reference)[:200]}, which is not among the function tools"
        )
