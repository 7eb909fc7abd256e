"""A custom tool's grammar, enforced in each model's own spelling of a call."""

import lark
import pytest

from enginebay.common.constraints import ToolChoice
from enginebay.common.errors import InvalidRequest
from enginebay.services.http.responses.custom import CustomTool, GrammarFormat
from tests.common.constraints.grammar.test_tool_calls import written
from tests.common.constraints.support import vocabulary
from tests.common.parsing.support import parse

PATCH = r"""
start: "*** Begin" LF hunk+ "*** End" LF?
hunk: "*** File: " /(.+)/ LF (("+" | "-") /(.*)/ LF)+ -> change
%import common.LF
"""
SUMS = r"""
start: sum  // It is recursive, and ignores blank space.
?sum: atom (("+" | "minus"i) atom)*
atom: INT | ESCAPED_STRING | "(" sum ")" | "a".."c"~2..3
%import common (INT, ESCAPED_STRING, WS)
%ignore WS
"""
FORMATS = "hermes", "qwen3_xml", "gemma4", "pythonic"
CASES = {
    "patch": (
        ("lark", PATCH),
        [
            '*** Begin\n*** File: a "b".py\n+print("\\n\té")\n-\n*** End',
            "*** Begin\n*** File: a\n+\n*** End\n",
        ],
        ["*** Begin\n*** End", "*** Begin\n*** File: a\nb\n*** End", "*** Begin\\n"],
    ),
    "sums": (
        ("lark", SUMS),
        ['(1 +\n((ab) MINUS "x\\"y"))\n', "7"],
        ["(1", "1 + abca", '"a"b"', ""],
    ),
    "any": (("lark", r"start: /[\s\S]+/"), ['a "b"\n\\'], [""]),
    "regex": (("regex", r'^(?P<n>\d+)\n"(a|b)"$'), ['12\n"a"'], ['12\n"a"!', '!12\n"a"']),
}


def compiled(name, syntax, definition):
    _, tool = CustomTool(format=GrammarFormat(syntax, definition)).as_function("f")
    choice = ToolChoice("named", "f")
    return vocabulary("tokens").compiler(name).compile(tools=[tool], choice=choice), tool


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("name", FORMATS)
def test_only_an_input_in_the_grammar_can_be_written(name, case):
    definition, valid, invalid = CASES[case]
    grammar, _ = compiled(name, *definition)
    for text in (*valid, *invalid):
        call = written(name, [("f", {"input": text})])
        assert vocabulary("tokens").accepts(grammar, call) == (text in valid), text


@pytest.mark.parametrize("name", FORMATS)
def test_whatever_is_written_parses_with_lark_itself(name):
    grammar, tool = compiled(name, "lark", SUMS)
    for seed in range(3):
        result = parse(vocabulary("tokens").walk(grammar, seed), name, tools=[tool])
        lark.Lark(SUMS, lexer="dynamic_complete").parse(result.calls[0][1]["input"])


@pytest.mark.parametrize(
    ("definition", "words"),
    [
        ("start: missing", "not valid Lark"),
        ('other: "a"', "start"),
        ("start: /a(?=b)/", "lookaround"),
        ("start: A\n%import .notes.A", "only from common"),
        ("start: A\n%import common.other.A", "only from common"),
    ],
)
def test_a_grammar_that_cannot_be_enforced_is_refused(definition, words):
    with pytest.raises(InvalidRequest, match=words):
        compiled("hermes", "lark", definition)
