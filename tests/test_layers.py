"""Imports point one way: services, backends, common."""

import ast
from importlib.util import resolve_name

import pytest

from enginebay.common.config.engines import ENGINE_TABLE
from tests.harness import ROOT

LAYERS = ("common", "backends", "services")
ENGINE_PACKAGES = {
    entry.packages[0].replace("-", "_"): name
    for name, entry in ENGINE_TABLE.items()
    if name != "transformers"  # Every engine reads tokenizers and configs with it.
}
SOURCES = [path.relative_to(ROOT) for layer in LAYERS for path in (ROOT / layer).rglob("*.py")]


def imports(path):
    package = ".".join(("enginebay", *path.parent.parts))
    for node in ast.walk(ast.parse((ROOT / path).read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            module = resolve_name("." * node.level + (node.module or ""), package)
            yield from (f"{module}.{alias.name}" for alias in node.names)


def is_allowed(path, module):
    layer, top, *rest = path.parts[0], *module.split(".")
    if top == "enginebay":
        return LAYERS.index(rest[0]) <= LAYERS.index(layer)
    if top in ENGINE_PACKAGES:
        return path.parts[:2] == ("backends", ENGINE_PACKAGES[top])
    if top == "torch":
        return layer == "backends"
    return layer == "services" or top not in ("google", "smg_grpc_proto")


def test_each_import_is_in_its_layer():
    assert len(SOURCES) > 50
    found = [(str(path), m) for path in SOURCES for m in imports(path) if not is_allowed(path, m)]
    assert found == []


@pytest.mark.parametrize(
    "module", ["torch", "vllm", "enginebay.backends.shared.lora", "google.protobuf"]
)
def test_the_rule_would_catch_a_stray_import(module):
    assert not is_allowed(next(path for path in SOURCES if path.parts[0] == "common"), module)


def test_the_table_of_engines_matches_the_folders():
    folders = {path.parent.name for path in ROOT.glob("backends/*/requirements.txt")}
    assert folders == ENGINE_TABLE.keys()
    for name in ENGINE_TABLE:
        source = (ROOT / "backends" / name / "check.py").read_text()
        assert "def check_arguments(" in source and "def check_model(" in source
