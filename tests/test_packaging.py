"""Enginebay away from its checkout: as a wheel, from a git URL, and as a packaged folder."""

import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import psutil
import pytest

from enginebay.backends import ENGINES
from enginebay.services.localai import backend_pb2 as pb
from enginebay.services.localai.client import spawn_backend
from tests.checkpoints import SMOLLM, fetch
from tests.frontend.frontend import LOCALAI_BIN, Site
from tests.harness import ROOT, chat

PACKAGES = ("common", "backends", "services")
SOURCES = (*PACKAGES, "scripts", "run.sh", "Makefile", "pyproject.toml", "setup.py")
SOURCES += ("README.md", "LICENSE")
QUESTION, ANSWER = "What is the capital of France?", "The capital of France is Paris."


def run(*command, cwd):
    result = subprocess.run(list(map(str, command)), cwd=cwd, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout[-2000:] + result.stderr[-2000:]
    return result.stdout


@pytest.fixture
def checkout(tmp_path):
    """A copy to build in, and to delete before the result runs."""
    copy = tmp_path / "checkout"
    copy.mkdir()
    for name in SOURCES:
        if (ROOT / name).is_dir():
            built = shutil.ignore_patterns("__pycache__", "*.so")
            shutil.copytree(ROOT / name, copy / name, ignore=built)
        else:
            shutil.copy(ROOT / name, copy)
    yield copy
    shutil.rmtree(tmp_path)  # An environment is gigabytes, and pytest keeps three runs' folders.


def build_wheel(checkout, folder):
    code = "import sys, setuptools.build_meta as build; build.build_wheel(sys.argv[1])"
    run(sys.executable, "-c", code, folder, cwd=checkout)
    return next(folder.glob("*.whl"))


def check_serves(command, cwd, avoiding):
    """It must answer, with no file open or mapped under any of the folders in `avoiding`."""
    with spawn_backend(list(map(str, command)), cwd=cwd) as client:
        client.load(pb.ModelOptions(Model=fetch(SMOLLM)))
        assert client.call("Predict", chat(QUESTION, Tokens=7)).message.decode() == ANSWER
        (front,) = [p for p in psutil.Process().children() if client.address in p.cmdline()]
        processes = [front, *front.children(recursive=True)]
        used = {mapping.path for process in processes for mapping in process.memory_maps()}
    assert any("kernels/cpu/lib" in path for path in used)
    assert not [path for path in used if any(Path(path).is_relative_to(a) for a in avoiding)]


def test_the_wheel_holds_every_source_file_and_builds_without_a_compiler(
    checkout, tmp_path, monkeypatch
):
    monkeypatch.setenv("CC", "false")
    files = [path for name in PACKAGES for path in (checkout / name).rglob("*") if path.is_file()]
    expected = {f"enginebay/{path.relative_to(checkout)}" for path in files}
    with zipfile.ZipFile(build_wheel(checkout, tmp_path)) as wheel:
        names = set(wheel.namelist())
        about = {name for name in names if ".dist-info/" in name}
        text = "".join(wheel.read(name).decode() for name in about if "RECORD" not in name)
    assert names - about == expected
    assert "enginebay = enginebay.services.cli.main:main" in text
    for engine in ENGINES:
        assert f'extra == "{engine}"' in text


@pytest.mark.long
@pytest.mark.parametrize("source", ["wheel", pytest.param("git", marks=pytest.mark.slow)])
def test_an_installed_package_serves_and_registers(checkout, tmp_path, source):
    if source == "wheel":
        url = build_wheel(checkout, tmp_path).as_uri()
    else:
        run("git", "init", "--quiet", cwd=checkout)
        run("git", "add", ".", cwd=checkout)
        author = ("-c", "user.name=test", "-c", "user.email=test@example.invalid")
        run("git", *author, "commit", "--quiet", "--message=Test", cwd=checkout)
        url = f"git+{checkout.as_uri()}"
    uv = shutil.which("uv") or ROOT / ".venvs/uv/bin/uv"
    venv = tmp_path / "my venv"
    run(uv, "venv", "--python", sys.executable, venv, cwd=tmp_path)
    run(uv, "pip", "install", "--python", venv, f"enginebay[transformers] @ {url}", cwd=tmp_path)
    shutil.rmtree(checkout)

    enginebay = venv / "bin" / "enginebay"
    check_serves([enginebay, "serve"], tmp_path, avoiding=[ROOT])
    assert "No problems found" in run(enginebay, "doctor", cwd=tmp_path)
    run(enginebay, "register", "backends", "--replace-stock", cwd=tmp_path)
    backends = tmp_path / "backends"
    assert sorted(os.listdir(backends)) == ["enginebay", "transformers"]
    check_serves([backends / "transformers" / "run.sh"], backends, avoiding=[ROOT])


@pytest.mark.long
def test_a_packaged_folder_serves_elsewhere(checkout, tmp_path):
    (checkout / ".venvs").symlink_to(ROOT / ".venvs")
    run("make", "package", cwd=checkout)
    built, site = checkout / "dist" / "enginebay", Site(tmp_path / "it's elsewhere")
    if LOCALAI_BIN:
        site.command("backends", "install", built, check=True)
    else:
        built.rename(site.backends / built.name)
    shutil.rmtree(checkout)

    run_sh = site.backends / "enginebay" / "run.sh"
    host_python = Path(sys.executable).resolve()
    check_serves([run_sh], run_sh.parent, avoiding=[ROOT, host_python, Path(os.__file__).parent])
    run(run_sh, "register", site.backends, "--replace-stock", cwd=tmp_path)
    assert sorted(os.listdir(site.backends)) == ["enginebay", "transformers"]
    if LOCALAI_BIN:
        site.add_model("text", "transformers", SMOLLM)
        with site.run() as localai:
            assert localai.chat("text", QUESTION, max_tokens=7).content == ANSWER
