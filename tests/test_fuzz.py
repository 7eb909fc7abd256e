"""A few seeds of each fuzzer, and the faults that longer runs have found."""

import pytest

from enginebay.common.constraints import ToolChoice
from tests.checkpoints import GRANITE, fetch
from tests.common.constraints.schema.test_schemas import fate
from tests.common.constraints.support import vocabulary
from tests.common.parsing.support import make_parser, tool
from tests.programs import fuzz, heavy


@pytest.mark.slow
@pytest.mark.parametrize("reader", [fuzz.fuzz_schema, fuzz.fuzz_gbnf])
def test_grammars(reader):
    for seed in range(40):
        reader(seed)


@pytest.mark.slow
def test_requests():
    with heavy.target(fetch(GRANITE, weights=False)) as target:
        for seed in range(40):
            fuzz.fuzz_request(seed, target)


def test_an_enum_without_strings_does_not_pass_the_empty_string():
    tools = [tool("f", x={"type": "string", "enum": [True]})]
    grammar = (
        vocabulary("tokens").compiler("gemma4").build(tools=tools, choice=ToolChoice("required"))
    )
    text = '<|tool_call>call:f{x:<|"|><|"|>}<tool_call|>'
    assert fate(grammar, text, make_parser("gemma4", tools=tools)) != "passed"
