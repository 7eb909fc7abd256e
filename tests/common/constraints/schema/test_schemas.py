"""Schemas as people write them: each is enforced, or is loosened and its output then validated."""

import datetime
import enum
import json
from typing import Literal

import jsonschema
import pydantic
import pytest

from enginebay.common.constraints import Constraint, ToolChoice
from enginebay.common.constraints.checks import OutputWatcher, run_checks
from enginebay.common.errors import InvalidRequest, SchemaViolation
from enginebay.common.parsing import TOOL_FORMATS, OutputParser
from tests.common.constraints.grammar.test_tool_calls import written
from tests.common.constraints.support import vocabulary
from tests.common.parsing.support import tool

DAYS = {"enum": ["Mon", "Tue", "Wed", "Thu", "Fri", "Sat", "Sun"], "type": "string"}
SOME_DAYS = {"type": "array", "items": DAYS, "uniqueItems": True}
INTEGER = {"type": "integer"}
ZOD_EMAIL = r"^(?!\.)(?!.*\.\.)([A-Za-z0-9_'+\-\.]*)[A-Za-z0-9_+-]@([a-z0-9]+\.)+[A-Za-z]{2,}$"
NOTATIONS = ["hermes", "qwen3_xml", "pythonic", "gemma4"]


def record(names):
    return {"type": "object", "propertyNames": names, "additionalProperties": INTEGER}


def build(schema, kind="json_schema"):
    return vocabulary("tokens").compiler().build(Constraint(kind, json.dumps(schema)))


def fate(grammar, text, parser=None):
    """Whether the text is masked while sampling, reported afterwards, or passed as valid."""
    if not vocabulary("tokens").accepts(grammar.lark, text):
        return "masked"
    try:
        run_checks(OutputWatcher(grammar.unenforced, parser).feed(text, None, is_last=True))
    except SchemaViolation:
        return "reported"
    return "passed"


ENFORCED = [
    (record({"type": "string"}), {"a": 1}, {"a": "x"}),
    (record({"pattern": "^x_"}), {"x_a": 1}, {"a": 1}),
    (record({"type": "string", "maxLength": 2}), {"ab": 1}, {"abc": 1}),
    (record({"$ref": "#/$defs/day"}) | {"$defs": {"day": DAYS}}, {"Mon": 1}, {"Moon": 1}),
    (SOME_DAYS, ["Sun", "Mon", "Fri"], ["Sun", "Mon", "Sun"]),
    (SOME_DAYS | {"minItems": 2}, ["Sun", "Mon"], ["Sun"]),
    (SOME_DAYS | {"maxItems": 1}, [], ["Sun", "Mon"]),
    ({"items": {"enum": [1, 12, None]}, "uniqueItems": True}, [12, 1, None], [1, 1]),
    (
        {"items": {"properties": {"a": INTEGER, "b": {"anyOf": [SOME_DAYS, {"type": "null"}]}}}},
        [{"a": 1, "b": ["Tue"]}, {"b": None}, {}],
        [{"b": ["Tue", "Tue"]}],
    ),
    (
        {"properties": {"b": SOME_DAYS, "next": {"$ref": "#"}}, "required": ["b"]},
        {"b": [], "next": {"b": ["Mon"]}},
        {"b": [], "next": {}},
    ),
    ({"additionalProperties": SOME_DAYS}, {"a": ["Mon"], "b": ["Mon"]}, {"a": ["Mon", "Mon"]}),
    ({"type": "string", "format": "file-path"}, "any text", 1),
    ({"type": "string", "format": "uuid4"}, "f47ac10b-58cc-4372-a567-0e02b2c3d479", "f47ac10b"),
    ({"$ref": "#n", "$defs": {"a": {"$anchor": "n", **INTEGER}}}, 1, "a"),
    ({"$ref": "#n", "definitions": {"a": {"$id": "#n", **INTEGER}}}, 1, "a"),
    ({"$ref": "urn:x:n", "$defs": {"a": {"$id": "urn:x:n", **INTEGER}}}, 1, "a"),
    (
        {
            "$id": "https://example.com/a/root.json",
            "items": {"$ref": "inner.json"},
            "$defs": {
                "n": {"type": "string"},
                "inner": {"$id": "inner.json", "$ref": "#/$defs/n", "$defs": {"n": INTEGER}},
            },
        },
        [1],
        ["a"],
    ),
    ({"anyOf": [{"not": {}}, INTEGER]}, 1, "a"),
    ({"items": [INTEGER], "additionalItems": False}, [1], [1, 2]),
    ({**INTEGER, "minimum": 1, "exclusiveMinimum": True}, 2, 1),
    ({"properties": {"a": {"required": True}}}, {"a": 1}, {}),
    ({"properties": {"a": {}}, "unevaluatedProperties": False}, {"a": 1}, {"b": 1}),
    ({"properties": {"not": INTEGER, "format": INTEGER}}, {"not": 1}, {"format": "a"}),
]
VALIDATED = [
    ({"type": "array", "items": INTEGER, "uniqueItems": True}, [1, 2], [1, 1], ["a"]),
    ({"type": "string", "pattern": r"\bcat\b"}, "a cat", "cats", "dog"),
    ({"type": "string", "pattern": ZOD_EMAIL}, "a.b@c.de", "a..b@c.de", "a"),
    ({"type": "string", "pattern": r"^(\p{L})\1$"}, "éé", "ab", 1),
    ({"type": "string", "not": {"const": "a"}}, "b", "a", 1),
    ({"oneOf": [{"type": "string"}, {"type": "string", "minLength": 2}]}, "a", "ab", 1),
    ({"type": "array", "contains": INTEGER}, [1], [], 1),
    (
        {"type": "object", "properties": {"a": INTEGER, "b": INTEGER}}
        | {"dependencies": {"a": ["b"]}},
        {"a": 1, "b": 2},
        {"a": 1},
        {"a": "x"},
    ),
    (
        {"type": "object", "properties": dict.fromkeys("abc", INTEGER | {"maximum": 5})}
        | {"minProperties": 2},
        {"a": 1, "b": 2},
        {"a": 1},
        {"a": 1, "b": 6},
    ),
]


@pytest.mark.parametrize(("schema", "good", "bad"), ENFORCED)
def test_what_a_grammar_can_enforce_needs_no_validation(schema, good, bad):
    grammar = build(schema)
    assert not grammar.unenforced
    assert [fate(grammar, json.dumps(value)) for value in (good, bad)] == ["passed", "masked"]


@pytest.mark.parametrize(("schema", "good", "subtle", "bad"), VALIDATED)
def test_the_rest_is_validated_and_the_grammar_keeps_what_it_can(schema, good, subtle, bad):
    grammar = build(schema)
    fates = [fate(grammar, json.dumps(value, ensure_ascii=False)) for value in (good, subtle, bad)]
    assert fates == ["passed", "reported", "masked"]


@pytest.mark.parametrize("name", NOTATIONS)
@pytest.mark.parametrize(
    ("schema", "good", "bad", "expected"),
    [(SOME_DAYS, ["Sun", "Mon"], ["Sun", "Sun"], "masked")]
    + [(schema, good, subtle, "reported") for schema, good, subtle, _ in VALIDATED],
)
def test_calls_in_every_notation(name, schema, good, bad, expected):
    tools = [tool("f", x=schema)]
    grammar = vocabulary("tokens").compiler(name).build(tools=tools, choice=ToolChoice("required"))
    for value, outcome in ((good, "passed"), (bad, expected)):
        parser = OutputParser(TOOL_FORMATS[name], None, prompt="", tools=tools)
        assert fate(grammar, written(name, [("f", {"x": value})]), parser) == outcome


def test_a_structural_tags_values_are_validated():
    structure = {"begin": "<f>", "schema": {"uniqueItems": True}, "end": "</f>"}
    grammar = build({"structures": [structure], "triggers": ["<f>"]}, "structural_tag")
    assert fate(grammar, "a <f>[1]</f> b <f>[1, 2]</f>") == "passed"
    assert fate(grammar, "a <f>[1]</f> b <f>[1, 1]</f>") == "reported"


def test_a_violation_names_the_rule_and_the_place_and_a_cut_answer_is_none():
    schemas = build({"properties": {"tags": {"uniqueItems": True}}}).unenforced
    with pytest.raises(
        SchemaViolation, match="the answer breaks the schema's uniqueItems at /tags"
    ):
        run_checks(OutputWatcher(schemas, None).feed('{"tags": [1, 1]}', None, is_last=True))
    run_checks(OutputWatcher(schemas, None).feed('{"tags": [1, 1', None, is_last=True))


@pytest.mark.parametrize(
    ("schema", "message"),
    [
        ({"type": "string", "minLength": "two"}, "two"),
        ({"type": "colour"}, "colour"),
        ({"type": "string", "pattern": "("}, "malformed"),
        ({**INTEGER, "minimum": 3, "maximum": 2}, "no text satisfies"),
        ({"$ref": "#nowhere"}, "nowhere"),
    ],
)
def test_loosening_hides_no_mistake(schema, message):
    with pytest.raises(InvalidRequest, match=message):
        build(schema)


class Colour(enum.StrEnum):
    RED = "red"
    BLUE = "blue"


class Cat(pydantic.BaseModel):
    kind: Literal["cat"]


class Dog(pydantic.BaseModel):
    kind: Literal["dog"]


class Owner(pydantic.BaseModel, extra="forbid"):
    id: pydantic.UUID4
    colours: set[Colour]
    counts: dict[Colour, bool]
    photo: bytes = pydantic.Field(max_length=8)
    born: datetime.date
    pet: Cat | Dog = pydantic.Field(discriminator="kind")


@pytest.mark.parametrize("seed", range(3))
def test_whatever_a_model_writes_under_pydantics_schema_is_valid(seed):
    schema = Owner.model_json_schema()
    for pet in ("Cat", "Dog"):  # A random walk would never leave an object that takes any key.
        schema["$defs"][pet]["additionalProperties"] = False
    text = vocabulary("tokens").walk(build(schema).lark, seed)
    jsonschema.validate(json.loads(text), schema)


def wide(count, **keywords):
    """An object of `count` properties, no two of which have the same schema."""
    properties = {f"p{index}": {"const": index} for index in range(count)}
    return {"type": "object", "properties": properties, **keywords}


def members(*indexes):
    return json.dumps({f"p{index}": index for index in indexes})


@pytest.mark.parametrize("count", [600, 1700])
def test_many_optional_properties_are_enforced(count):
    grammar = build({"type": "array", "items": wide(count)})
    for indexes in ((), (0,), (count - 1,), (3, 15, 16, 256, 599)):
        assert fate(grammar, f"[{members(*indexes)}]") == "passed"
    for text in ('{"p7": 8}', '{"p7": 7, "p7": 7}', '{"p7": 7, }'):
        assert fate(grammar, f"[{text}]") == "masked"


def test_required_properties_among_many_optional_ones():
    grammar = build(wide(600, required=["p20", "p300"]))
    for indexes in ((20, 300), (0, 20, 21, 299, 300, 599)):
        assert fate(grammar, members(*indexes)) == "passed"
    for indexes in ((), (20,), (0, 300), (20, 301)):
        assert fate(grammar, members(*indexes)) == "masked"


@pytest.mark.parametrize("schema", [wide(600, minProperties=2), wide(3000, required=["p9"])])
def test_what_does_not_fit_around_many_properties_is_validated(schema):
    grammar = build(schema)
    assert fate(grammar, members(7, 9)) == "passed"
    assert fate(grammar, members(7)) == "reported"


def test_a_product_of_unions_keeps_its_type_when_loosened():
    unions = [{"anyOf": [{"required": [f"k{i}{j}"]} for j in range(3)]} for i in range(16)]
    assert fate(build({"type": "object", "allOf": unions}), "1") == "masked"


def test_a_pattern_of_too_many_repetitions_is_refused_before_it_is_compiled():
    with pytest.raises(InvalidRequest, match="more than 4096 repetitions"):
        build({"type": "string", "pattern": "a?" * 30_000})
