import contextlib
import itertools
import json
import os
import shutil
import subprocess

import pytest

from enginebay.services.cli import register as command
from enginebay.services.localai.registration import installs
from tests.harness import RUN_SH

OURS = ["enginebay", "enginebay-vllm"]
STOCK = {
    "vllm": {"name": "vllm", "meta_backend_for": "cpu-vllm"},
    "cpu-vllm": {"alias": "vllm"},
    "vllm-development": {"name": "vllm-development", "meta_backend_for": "cuda12-vllm-development"},
    "cuda12-vllm-development": {"alias": "vllm"},
    "renamed": {"name": "transformers", "meta_backend_for": "whisper"},
    "cpu-sglang": {"alias": "sglang"},
    "vllm-omni": {"alias": "vllm-omni"},
    "whisper": {},
}
UNTOUCHED = ["cpu-sglang", "vllm-omni", "whisper"]


def make_root(root):
    """The real run.sh, beside two environments whose `enginebay` prints what it was given."""
    for engine in ("transformers", "vllm"):
        environment = root / ".venvs" / engine
        for package in (engine, "torch"):
            about = environment / f"lib/python3/site-packages/{package}-1.0.dist-info"
            about.mkdir(parents=True)
            (about / "METADATA").write_text(f"Name: {package}\nVersion: 1.0\n")
        program = environment / "bin" / "enginebay"
        program.parent.mkdir()
        program.write_text('#!/bin/sh\nprintf "%s|" "$ENGINEBAY_ENGINE" "$@"\n')
        program.chmod(0o755)
    shutil.copy(RUN_SH, root)
    return root


@pytest.fixture
def use_root(monkeypatch):
    def use_root(root):
        make_root(root)
        for module in (installs, command):
            monkeypatch.setattr(module, "find_root", lambda: root)

    return use_root


@pytest.fixture
def backends(tmp_path, use_root):
    use_root(tmp_path / 'it\'s $HOME `x` "é" \\ *\n1')
    return tmp_path / "back [ends]*"


def add_stock(backends, entries=STOCK):
    for name, fields in entries.items():
        (backends / name).mkdir(parents=True)
        (backends / name / "metadata.json").write_text(json.dumps(fields))
        (backends / name / "run.sh").write_text(f"stock {name}")


def contents(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


def visible(backends):
    return sorted(path.parent.name for path in backends.glob("*/run.sh"))


def spawn(backends, name, *args):
    return subprocess.check_output([backends / name / "run.sh", *args], text=True, cwd="/")


def refusal(capsys, *args, **flags):
    with pytest.raises(SystemExit, match="1"):
        command.register(*args, **flags)
    return capsys.readouterr().err


def test_each_installed_engine_gets_a_real_folder_that_starts_it(backends):
    command.register(backends)
    assert sorted(os.listdir(backends)) == OURS
    assert not any(path.is_symlink() for path in backends.iterdir())
    assert spawn(backends, "enginebay", "--addr", "a b") == "transformers|--addr|a b|"
    assert spawn(backends, "enginebay-vllm", "serve", "m") == "vllm|serve|m|"


def test_stock_backends_stay_unless_asked(backends):
    add_stock(backends)
    before = contents(backends)
    command.register(backends)
    assert before.items() < contents(backends).items()


def test_replace_stock_is_idempotent_and_undo_restores_every_byte(backends):
    add_stock(backends)
    before = contents(backends)
    command.register(backends, replace_stock=True)
    assert visible(backends) == sorted([*OURS, "transformers", "vllm", *UNTOUCHED])
    assert spawn(backends, "vllm") == "vllm|"
    once = contents(backends)
    assert set(before.values()) <= set(once.values())
    command.register(backends, replace_stock=True)
    command.register(backends)
    assert contents(backends) == once
    for _ in range(2):
        command.register(backends, undo=True)
        assert contents(backends) == before


def test_a_stock_backend_that_was_installed_again_is_kept_too(backends, capsys):
    for version in ("old", "new"):
        add_stock(backends, {"cpu-vllm": {"alias": "vllm", "version": version}})
        command.register(backends, replace_stock=True)
    command.register(backends, undo=True)
    assert "new" in (backends / "cpu-vllm/metadata.json").read_text()
    (old,) = backends.glob(".enginebay/aside/*/cpu-vllm")
    assert f"kept {old}" in capsys.readouterr().out


def test_a_link_is_moved_and_never_written_through(backends, tmp_path):
    add_stock(tmp_path, {"elsewhere": {}})
    backends.mkdir()
    (backends / "vllm").symlink_to("../elsewhere")
    command.register(backends, replace_stock=True)
    command.register(backends, undo=True)
    assert (backends / "vllm").is_symlink()
    assert (backends / "vllm/run.sh").read_text() == "stock elsewhere"


def test_undo_keeps_files_that_it_did_not_write(backends):
    command.register(backends)
    (backends / "enginebay/notes.txt").write_text("mine")
    command.register(backends, undo=True)
    assert [path.read_text() for path in backends.glob("*/*")] == ["mine"]
    assert not (backends / "enginebay").exists()


def test_anothers_folder_under_our_name_is_not_overwritten(backends, capsys):
    add_stock(backends, {"enginebay": {}})
    before = contents(backends)
    assert "--replace-stock" in refusal(capsys, backends)
    assert contents(backends) == before


def test_an_installation_inside_the_folder_stays_where_it_is(tmp_path, use_root):
    use_root(tmp_path / "enginebay")
    command.register(tmp_path, replace_stock=True)
    assert spawn(tmp_path, "transformers") == "transformers|"
    command.register(tmp_path, undo=True)
    assert visible(tmp_path) == ["enginebay"]


@pytest.mark.parametrize(
    ("file", "text", "words"),
    [
        (".enginebay/enginebay.json", '{"format": 2}', "format 2"),
        ("vllm/enginebay.json", '{"format": 2}', "format 2"),
        ("whisper/metadata.json", "{", "whisper/metadata.json is not a JSON object"),
    ],
)
def test_what_it_cannot_read_stops_it_before_any_change(backends, capsys, file, text, words):
    add_stock(backends)
    (backends / file).parent.mkdir(exist_ok=True)
    (backends / file).write_text(text)
    before = contents(backends)
    assert words in refusal(capsys, backends, replace_stock=True)
    assert contents(backends) == before


def test_from_this_checkout(tmp_path):
    subprocess.run([RUN_SH, "register", "backends"], cwd=tmp_path, check=True)
    assert spawn(tmp_path / "backends", "enginebay", "--version").startswith("enginebay ")


class Killed(BaseException):
    pass


def run_until_step(limit, monkeypatch, backends, **flags):
    """Whether the command got to its end in fewer than `limit` changes to the file system."""
    steps = iter(range(limit))

    def counted(function):
        def call(*args, **kwargs):
            if next(steps, None) is None:
                raise Killed
            return function(*args, **kwargs)

        return call

    with monkeypatch.context() as patch, contextlib.suppress(Killed):
        for name in ("mkdir", "rename", "replace", "unlink", "rmdir", "chmod"):
            patch.setattr(os, name, counted(getattr(os, name)))
        command.register(backends, **flags)
        return True
    return False


@pytest.mark.long
@pytest.mark.parametrize("interrupted", ["replace_stock", "undo"])
@pytest.mark.parametrize("is_repeated", [False, True])
def test_a_run_killed_at_any_step_can_be_undone(backends, monkeypatch, interrupted, is_repeated):
    add_stock(backends, {name: STOCK[name] for name in ("vllm", "cpu-vllm", "whisper")})
    before = contents(backends)
    for limit in itertools.count():
        if interrupted == "undo":
            command.register(backends, replace_stock=True)
        has_finished = run_until_step(limit, monkeypatch, backends, **{interrupted: True})
        if is_repeated:
            command.register(backends, replace_stock=True)
            assert visible(backends) == [*OURS, "transformers", "vllm", "whisper"]
        command.register(backends, undo=True)
        assert contents(backends) == before, limit
        if has_finished:
            break
    assert limit > 10


def test_a_plain_register_brings_the_stock_names_to_a_moved_checkout(backends, use_root, tmp_path):
    add_stock(backends)
    before = contents(backends)
    command.register(backends, replace_stock=True, replace_llama_cpp=True)
    shutil.rmtree(installs.find_root())
    use_root(tmp_path / "moved")
    command.register(backends)
    started = [spawn(backends, name) for name in ("transformers", "vllm", "llama-cpp")]
    assert started == ["transformers|", "vllm|", "transformers|"]
    command.register(backends, undo=True)
    assert contents(backends) == before


def test_an_entry_that_cannot_follow_the_checkout_fails_it(backends, use_root, tmp_path, capsys):
    command.register(backends, replace_stock=True)
    shutil.rmtree(installs.find_root())
    use_root(tmp_path / "moved")
    shutil.rmtree(tmp_path / "moved/.venvs/vllm")
    assert "cannot start enginebay-vllm or vllm" in refusal(capsys, backends)


def test_taking_llama_cpp_keeps_its_builds_and_its_rpc_server(backends):
    meta = {"name": "llama-cpp", "meta_backend_for": "cpu-llama-cpp"}
    builds = {name: {"alias": "llama-cpp"} for name in ("cpu-llama-cpp", "vulkan-llama-cpp")}
    add_stock(backends, {"llama-cpp": meta, **builds, "cpu-ik-llama-cpp": {}, **STOCK})
    (backends / "cpu-llama-cpp/llama-cpp-rpc-server").write_text("rpc")
    before = contents(backends)
    command.register(backends, replace_stock=True)
    assert (backends / "llama-cpp/run.sh").read_text() == "stock llama-cpp"
    command.register(backends, undo=True)
    for _ in range(2):
        command.register(backends, replace_llama_cpp=True)
        assert spawn(backends, "llama-cpp") == "transformers|"
        assert (backends / "llama-cpp/llama-cpp-rpc-server").read_text() == "rpc"
        for name in (*builds, "cpu-ik-llama-cpp", "vllm"):
            assert (backends / name / "run.sh").read_text() == f"stock {name}"
        assert not any((backends / name / "metadata.json").exists() for name in builds)
    command.register(backends, undo=True)
    assert contents(backends) == before


@pytest.mark.parametrize(("marker", "text"), [("test-build", ""), ("variant", "cpu\n")])
@pytest.mark.parametrize(("stock", "is_replaced"), [("cuda12-vllm", False), ("cpu-vllm", True)])
def test_a_cpu_build_replaces_no_gpu_backend(backends, capsys, marker, text, stock, is_replaced):
    (installs.find_root() / ".venvs/vllm" / marker).write_text(text)
    meta = {"name": "vllm", "meta_backend_for": stock}
    add_stock(backends, {"vllm": meta, stock: {"alias": "vllm"}})
    command.register(backends, replace_stock=True)
    assert (stock not in visible(backends)) == is_replaced
    assert ("left the name vllm alone" not in capsys.readouterr().out) == is_replaced
    assert {"transformers", "enginebay-vllm"} < set(visible(backends))


def test_a_package_from_a_gallery_keeps_its_alias_and_meta_entry(tmp_path, use_root):
    meta = {"name": "enginebay", "meta_backend_for": "cpu-enginebay"}
    add_stock(tmp_path, {"enginebay": meta, "cpu-enginebay": {"alias": "enginebay"}})
    use_root(tmp_path / "cpu-enginebay")
    before = contents(tmp_path)
    command.register(tmp_path)
    command.register(tmp_path, replace_stock=True)
    assert before.items() < contents(tmp_path).items()
    assert spawn(tmp_path, "transformers") == "transformers|"
