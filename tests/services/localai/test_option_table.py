import os
import re
from pathlib import Path

import pytest

from enginebay.common.config.options import parse_options
from enginebay.common.limits import Limits
from enginebay.services.localai.backend_pb2 import ModelOptions
from enginebay.services.localai.config.model_options import read_model_options
from enginebay.services.localai.config.option_table import OPTION_TABLE, Satisfied, Setting

FIELDS = ModelOptions.DESCRIPTOR.fields_by_name
# What LocalAI sends for a YAML with only a name, a backend and a model.
PLAIN = {
    **{"Model": "m", "ModelFile": "/models/m", "ModelPath": "/models", "ContextSize": 4096},
    **{"Seed": 12345, "NBatch": 512, "MMap": True, "NGPULayers": 99999999, "Threads": 8},
    "FlashAttention": "auto",
}
SAMPLES = {
    "EngineArgs": {"EngineArgs": '{"a": 1}'},
    "DType": {"DType": "half"},
    "LoraScales": {"LoraScales": [0.5], "LoraAdapters": ["a"]},
    "MMap": {"MMap": False},
    "Proxy": {"Proxy": {}},
    "GrammarTriggers": {"GrammarTriggers": [{}]},
}


def with_field_set(name):
    field = FIELDS[name]
    by_type = {field.TYPE_STRING: "x", field.TYPE_INT32: 7, field.TYPE_FLOAT: 0.5}
    value = by_type.get(field.type, True)
    sample = SAMPLES.get(name) or {name: [value] if field.is_repeated else value}
    return ModelOptions(**PLAIN | sample)


def test_every_field_has_a_row():
    assert set(OPTION_TABLE) == set(FIELDS)


@pytest.mark.skipif("LOCALAI_SOURCE" not in os.environ, reason="needs a checkout of LocalAI")
def test_every_field_in_localais_own_proto_has_a_row():
    proto = Path(os.environ["LOCALAI_SOURCE"], "backend/backend.proto").read_text()
    body = proto.partition("message ModelOptions {")[2].partition("\n}")[0]
    theirs = {name: int(number) for name, number in re.findall(r"(\w+) *= *(\d+);", body)}
    assert theirs == {name: FIELDS[name].number for name in OPTION_TABLE}


@pytest.mark.parametrize(
    "name", [n for n, row in OPTION_TABLE.items() if not isinstance(row, Satisfied)]
)
def test_a_field_changes_the_model_or_warns_by_name(name, caplog):
    row, plain = OPTION_TABLE[name], read_model_options(ModelOptions(**PLAIN))
    spec = read_model_options(with_field_set(name))
    assert (spec != plain) != (f"ignoring {row.key or name}" in caplog.text)
    if isinstance(row, Setting):
        parsed = parse_options(spec, {}, Limits())
        assert parsed != parse_options(plain, {}, Limits())
        assert parsed.engine_args.keys() <= {"swap_space"}


@pytest.mark.parametrize(
    "defaults",
    [
        PLAIN,
        PLAIN | {"NBatch": 2048},
        PLAIN | {"NBatch": 3000, "Embeddings": True},
        PLAIN | {"NBatch": 4096},
        {"Model": "from another client"},
    ],
)
def test_what_is_sent_unasked_gives_no_warning(defaults, caplog):
    read_model_options(ModelOptions(**defaults))
    assert not caplog.messages


def test_a_field_of_a_later_localai_warns_by_number(caplog):
    read_model_options(ModelOptions.FromString(b"\xa0\x06\x01"))
    assert "ignoring field 100 of ModelOptions" in caplog.text
