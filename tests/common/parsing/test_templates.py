"""Real chat templates: the call that each writes is detected, parsed and fits the grammar.

The templates belong to the models' makers. ENGINEBAY_TEST_TEMPLATES names a folder of them.
"""

import json
import os
import re
from pathlib import Path

import pytest

from enginebay.common.constraints import ToolChoice
from enginebay.common.parsing import OutputParser, choose_formats
from tests.common.constraints.support import vocabulary
from tests.common.parsing.support import collect, tool

FOLDER = os.environ.get("ENGINEBAY_TEST_TEMPLATES")
TEMPLATES = sorted(Path(FOLDER).glob("*.jinja")) if FOLDER else []
ARGUMENTS = {"days": 3, "exact": True, "town": "São Paulo"}
TOOL = tool("forecast", days="integer", exact="boolean", town="string")
TOOL["function"]["description"] = "The weather."
for schema in TOOL["function"]["parameters"]["properties"].values():
    schema["description"] = "A parameter."


def assistant_turn(template):
    """The template's own spelling of a call, with what comes before and after it."""
    from transformers.utils.chat_template_utils import render_jinja_template

    for arguments in (ARGUMENTS, json.dumps(ARGUMENTS, ensure_ascii=False)):
        function = {"name": "forecast", "arguments": arguments}
        call = {"type": "function", "id": "abcde1234", "function": function}
        messages = [
            {"role": "user", "content": "QUESTION"},
            {"role": "assistant", "content": "", "tool_calls": [call]},
        ]
        try:
            [text], _ = render_jinja_template(
                [messages], tools=[TOOL], chat_template=template, bos_token="", eos_token=""
            )
        except TypeError:  # this template takes the arguments as a string
            continue
        return text.rpartition("QUESTION")[2]
    raise AssertionError("the template renders no call")


@pytest.mark.parametrize("path", TEMPLATES, ids=lambda path: path.stem)
def test_a_rendered_call_parses_back(path):
    template = path.read_text("utf-8")
    formats = choose_formats(template)
    dialect = formats.tool.dialects[0]
    turn = assistant_turn(template)
    start = " to=" if formats.tool.name == "harmony" else dialect.open.strip() or "{"
    text = turn[turn.index(start) :]
    result = collect(OutputParser(formats.tool, formats.reasoning, prompt="", tools=[TOOL]), text)
    assert result.calls == [("forecast", ARGUMENTS)]
    assert re.fullmatch(r"(<[^<>]+>|\[e~\[|\s)*", result.content)  # only the end of the turn

    # gpt-oss's header order and Mistral Nemo's trailing id are how history is written, not calls.
    if formats.tool.name != "harmony" and '"id"' not in text:
        words = vocabulary("tokens")
        lark = words.compiler(formats.tool).compile(tools=[TOOL], choice=ToolChoice("required"))
        assert words.accepts(lark, text.removesuffix(result.content).rstrip()), text
