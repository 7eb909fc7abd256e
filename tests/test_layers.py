"""Imports point one way: between the layers, between any two folders, and by each room's rule."""

import ast
import graphlib
import re
from collections import defaultdict
from importlib.util import resolve_name
from pathlib import Path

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

EMBEDDED = Path("backends/transformers")
ROOMS = {
    "batch": (),
    "schedule": ("batch",),
    "sample": ("batch",),
    "loop": ("batch", "schedule", "sample"),
    "weights": ("native",),
    "native": ("batch", "sample", "loop", "weights"),
    "hf": ("batch", "sample", "loop", "weights", "native"),
}
"""The rooms of the embedded engine, and the others that each may import."""
TORCH_PACKAGES = {"torch", "transformers", "triton", "accelerate", "sentence_transformers"}
FAMILY = re.compile(r"(?i)llama|gemma|qwen|granite|mistral|deepseek|lfm2|smollm|gpt.?oss|bert")
COMMENT = re.compile(r'(?s)""".*?"""|/\*.*?\*/|(?:# |//)[^\n]*')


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


def folder_of(module):
    """The folder that holds one of our modules, or a name in one."""
    path = Path(*module.split(".")[1:])
    return next(folder for folder in (path, *path.parents) if (ROOT / folder).is_dir())


def folder_imports(sources):
    """(source, folder) for each import of our own code."""
    for path in sources:
        yield from ((path, folder_of(m)) for m in imports(path) if m.startswith("enginebay."))


def find_cycle(pairs):
    """A folder stands for all that is below it, except against its own subfolders."""
    graph = defaultdict(set)
    for importer, imported in pairs:
        depth = len({importer, *importer.parents} & {imported, *imported.parents})
        if importer != imported:
            graph[Path(*importer.parts[:depth])].add(Path(*imported.parts[:depth]))
    try:
        graphlib.TopologicalSorter(graph).prepare()
    except graphlib.CycleError as error:
        return " imports ".join(map(str, reversed(error.args[1])))


def test_no_folders_import_each_other():
    pairs = [(path.parent, folder) for path, folder in folder_imports(SOURCES)]
    assert len(set(pairs)) > 100
    assert find_cycle(pairs) is None


@pytest.mark.parametrize(
    ("edges", "is_cycle"),
    [
        ("a/x>a/y a/y>a/x", True),
        ("a>a/x a/x>a", True),
        ("a/x/1>a/y/1 a/y/2>a/x/2", True),
        ("a>b b>c c>a", True),
        ("a>a/x a/x>a/y a/y>b a>a", False),
    ],
)
def test_the_search_would_find_a_cycle(edges, is_cycle):
    assert bool(find_cycle([map(Path, edge.split(">")) for edge in edges.split()])) == is_cycle


def sources_in(room):
    return [path for path in SOURCES if path.is_relative_to(EMBEDDED / room)]


def test_each_room_imports_only_what_its_rule_allows():
    rooms = {path.parts[2] for path in sources_in(".") if path.parent != EMBEDDED}
    assert rooms <= ROOMS.keys()
    strays = [
        (str(path), str(folder))
        for room in rooms
        for path, folder in folder_imports(sources_in(room))
        if folder.is_relative_to(EMBEDDED)
        and not any(folder.is_relative_to(EMBEDDED / other) for other in (room, *ROOMS[room]))
    ]
    assert strays == []


def test_of_the_rooms_only_hf_and_its_sampler_import_torch():
    sources = [path for room in ROOMS if room != "hf" for path in sources_in(room)]
    found = {path for path in sources for m in imports(path) if m.split(".")[0] in TORCH_PACKAGES}
    assert found == {EMBEDDED / "sample/batched.py"}


def test_hf_knows_no_family_of_the_compiled_step():
    folders = {folder for _, folder in folder_imports(sources_in("hf"))}
    assert EMBEDDED / "native/models" not in folders


def test_scheduling_weights_and_kernels_name_no_family():
    rooms = ("batch", "schedule", "loop", "weights")
    files = [ROOT / path for room in rooms for path in sources_in(room)]
    files += (ROOT / EMBEDDED).glob("native/csrc/*.[ch]")
    code = {path.name: COMMENT.sub("", path.read_text()) for path in files}
    assert "scheduler.py" in code and "simd.h" in code
    assert [(name, found[0]) for name, text in code.items() if (found := FAMILY.search(text))] == []


def test_the_table_of_engines_matches_the_folders():
    folders = {path.parent.name for path in ROOT.glob("backends/*/requirements.txt")}
    assert folders == ENGINE_TABLE.keys()
    for name in ENGINE_TABLE:
        source = (ROOT / "backends" / name / "check.py").read_text()
        assert "def check_arguments(" in source and "def check_model(" in source
