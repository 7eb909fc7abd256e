"""Shows the tools to a model whose chat template does not, or does only for a tidy schema."""

import json
from collections.abc import Sequence
from typing import Any

from ..json_types import is_dict
from ..parsing import ToolFormat
from ..parsing.arguments.schema import ANY, allowed_types
from ..parsing.writing import write_calls
from .messages import Tool

_MAX_SCHEMA_DEPTH = 16


def describe_tools(tools: Sequence[Tool], tool_format: ToolFormat) -> str:
    """Text for the system turn. DeepSeek's models get the layouts that they were trained on."""
    functions = [tool["function"] for tool in tools]
    if tool_format.name == "deepseek_v31":
        heading = "## Tools\nYou have access to the following tools:"
        entries = [
            f"### {f['name']}\nDescription: {f.get('description') or ''}\n\n"
            f"Parameters: {_json(f.get('parameters', {}))}"
            for f in functions
        ]
    elif tool_format.name == "deepseek_v3":
        heading = "## Tools\n\n### Function\n\nYou have the following functions available:"
        entries = [f"- `{f['name']}`:\n```json\n{_json(f)}\n```" for f in functions]
    else:
        heading = "# Tools\n\nYou can call these functions:"
        entries = ["<tools>\n" + "\n".join(map(_json, functions)) + "\n</tools>"]
    example = write_calls(tool_format.dialects[0], [("function_name", {"parameter": "value"})])
    rule = (
        f"To call a function, write exactly this form, outside any code block:\n{example}\n"
        "Its result will follow your turn. If you need no function, just answer."
    )
    return "\n\n".join([heading, *entries, rule])


def announce_tools(tools: Sequence[Tool]) -> str:
    """Text for the place in a conversation at which these tools join it."""
    heading = "From here on, you can also call these functions:"
    return "\n".join([heading, *(_json(tool["function"]) for tool in tools)])


def list_functions(tools: Sequence[Tool]) -> str:
    """For the templates that take the tools as one string of JSON."""
    return _json([tool["function"] for tool in tools])


def with_full_schema(tool: Tool) -> Tool:
    """The tool with every optional field that some template reads without checking for it."""
    function = tool["function"]
    root: dict[str, Any] = function.get("parameters") or {}
    parameters = _completed({"type": "object"} | root, root, 0)
    filled = {"description": function.get("description") or "", "parameters": parameters}
    return {**tool, "type": "function", "function": function | filled}


def _completed(schema: Any, root: Any, depth: int) -> dict[str, Any]:
    node: dict[str, Any] = dict(schema) if is_dict(schema) else {}
    if not isinstance(node.get("type"), str):
        types = allowed_types(node, root)
        node["type"] = "string" if types == ANY else max(types - {"null"}, default="null")
    node["description"] = node.get("description") or ""
    if depth >= _MAX_SCHEMA_DEPTH:
        return node
    if node["type"] == "array":
        node["items"] = _completed(node.get("items"), root, depth + 1)
    elif node["type"] == "object":
        members: dict[str, Any] = node["properties"] if is_dict(node.get("properties")) else {}
        node["properties"] = {k: _completed(v, root, depth + 1) for k, v in members.items()}
        node["required"] = node.get("required") or []
    return node


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)
