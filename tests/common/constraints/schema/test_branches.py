"""A schema's branches allow what the schema allows, by the jsonschema library's judgement."""

import jsonschema
import pytest

from enginebay.common.constraints.schema.schemas import branches
from enginebay.common.errors import InvalidRequest

VALUES = [
    *(None, True, 0, 1, 3, 2.5, 9, "", "ab", "abcdef", [], [1]),
    *({}, {"a": 1}, {"a": 9}, {"a": "x"}, {"b": 1}, {"b": "x"}, {"a": 1, "b": "x"}, {"c": 1}),
]
NUMBER_A = {"type": "object", "properties": {"a": {"type": "number"}}}


@pytest.mark.parametrize(
    "parts",
    [
        [{"type": ["string", "number"]}, {"type": ["integer", "null"]}],
        [{"type": "string"}, {"type": "integer"}],
        [{"type": "integer", "minimum": 0, "maximum": 9}, {"minimum": 1, "maximum": 3}],
        [{"type": "string", "maxLength": 9}, {"anyOf": [{"maxLength": 2}, {"minLength": 6}]}],
        [NUMBER_A | {"required": ["a"]}, {"required": ["b"]}],
        [NUMBER_A, {"properties": {"a": {"maximum": 5}, "b": {"type": "string"}}}],
        [NUMBER_A | {"additionalProperties": False}, {"properties": {"b": {}}}],
        [NUMBER_A | {"additionalProperties": {"type": "string"}}, {"properties": {"b": {}}}],
    ],
)
def test_all_of_is_merged_without_changing_its_meaning(parts):
    schema = {"allOf": parts}
    merged = [jsonschema.Draft202012Validator(branch) for branch in branches(schema, schema)]
    expected = [*filter(jsonschema.Draft202012Validator(schema).is_valid, VALUES)]
    assert [value for value in VALUES if any(each.is_valid(value) for each in merged)] == expected


def test_rules_that_cannot_be_merged_are_named():
    schema = {"allOf": [{"pattern": "a"}, {"pattern": "b"}]}
    with pytest.raises(InvalidRequest, match="two different pattern"):
        branches(schema, schema)
