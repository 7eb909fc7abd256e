import json
import re

import jsonschema
import pytest

from tests.harness import Code, chat, raw, refused

SCHEMA = {
    "type": "object",
    "properties": {
        "animal": {"enum": ["cat", "émeu"]},
        "legs": {"type": "integer", "minimum": 2, "maximum": 4},
    },
    "required": ["animal", "legs"],
    "additionalProperties": False,
}
GBNF = """
the-answer ::= ("yes" |
   "no")  # a body may span lines
root ::= the-answer ", " [0-9] [0-9] "!"
"""


@pytest.mark.parametrize("fields", [{}, {"Temperature": 1.5, "Seed": 3, "IgnoreEOS": True}])
def test_gbnf_is_enforced_to_its_end(smollm, fields):
    answer = smollm.stream(raw("Write a poem.", Grammar=GBNF, Tokens=30, **fields))
    assert re.fullmatch(r"(yes|no), \d\d!", answer.message)
    assert answer.tokens < 30


def test_a_json_schema_is_enforced(smollm):
    answer = smollm.predict(chat("Write a poem.", Grammar=json.dumps(SCHEMA), Tokens=80))
    jsonschema.validate(json.loads(answer.message), SCHEMA)


@pytest.mark.parametrize("grammar", ['root ::= "a', "root ::= missing", '{"type": "bird"}'])
def test_an_invalid_grammar_is_refused_with_no_output(smollm, grammar):
    with refused(Code.INVALID_ARGUMENT, "grammar"):
        next(smollm.call("PredictStream", raw("Hello", Grammar=grammar, Tokens=4)))


def test_a_schema_of_600_optional_properties_is_served(smollm):
    schema = {"type": "object", "properties": {f"p{n}": {"const": n} for n in range(600)}}
    answer = smollm.predict(chat("Write JSON.", Grammar=json.dumps(schema), Tokens=12))
    assert re.match(r'\{(\}|"p(\d+)": ?\2)', answer.message)
