"""Enginebay away from its checkout: as a wheel, from a git URL, and as a packaged folder."""

import filecmp
import json
import os
import shutil
import subprocess
import sys
import zipfile
from importlib import metadata
from pathlib import Path

import numpy as np
import psutil
import pytest

from enginebay.backends import ENGINES
from enginebay.services.localai import backend_pb2 as pb
from enginebay.services.localai.client import spawn_backend
from tests.checkpoints import CROSS_ENCODER, MINILM, SMOLLM, SMOLVLM, fetch
from tests.conformance.conftest import SMALL_IMAGES
from tests.conformance.test_media import picture
from tests.frontend.frontend import LOCALAI_BIN, Site
from tests.gguf_files import write_llama
from tests.harness import ROOT, chat, raw

PACKAGES = ("common", "backends", "services")
SOURCES = (*PACKAGES, "scripts", "run.sh", "install.sh", "Makefile", "pyproject.toml", "setup.py")
SOURCES += ("README.md", "LICENSE")
QUESTION, ANSWER = "What is the capital of France?", "The capital of France is Paris."


def run(*command, **kwargs):
    result = subprocess.run(list(map(str, command)), capture_output=True, text=True, **kwargs)
    assert result.returncode == 0, result.stdout[-2000:] + result.stderr[-2000:]
    return result.stdout


def copy_sources(copy):
    """A checkout to build in, and to delete before the result runs."""
    copy.mkdir()
    for name in SOURCES:
        if (ROOT / name).is_dir():
            built = shutil.ignore_patterns("__pycache__", "*.so")
            shutil.copytree(ROOT / name, copy / name, ignore=built)
        else:
            shutil.copy(ROOT / name, copy)
    return copy


@pytest.fixture
def checkout(tmp_path):
    yield copy_sources(tmp_path / "checkout")
    shutil.rmtree(tmp_path)  # An environment is gigabytes, and pytest keeps three runs' folders.


def build_wheel(checkout, folder):
    code = "import sys, setuptools.build_meta as build; build.build_wheel(sys.argv[1])"
    run(sys.executable, "-c", code, folder, cwd=checkout)
    return next(folder.glob("*.whl"))


def check_serves(command, cwd, avoiding, env=None):
    """It must answer, with no file open or mapped under any of the folders in `avoiding`."""
    with spawn_backend(list(map(str, command)), cwd=cwd, env=env) as client:
        client.load(pb.ModelOptions(Model=fetch(SMOLLM)))
        assert client.call("Predict", chat(QUESTION, Tokens=7)).message.decode() == ANSWER
        (front,) = [p for p in psutil.Process().children() if client.address in p.cmdline()]
        processes = [front, *front.children(recursive=True)]
        used = {mapping.path for process in processes for mapping in process.memory_maps()}
    assert any("native/lib" in path for path in used)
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


@pytest.mark.packaging
@pytest.mark.parametrize("source", ["wheel", "git"])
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


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    """A LocalAI's folders, with the package installed and its checkout gone."""
    folder = tmp_path_factory.mktemp("package")
    checkout, site = copy_sources(folder / "checkout"), Site(folder / "it's elsewhere")
    (checkout / ".venvs").symlink_to(ROOT / ".venvs")
    run("make", "image" if LOCALAI_BIN else "package", cwd=checkout)
    built = checkout / "dist" / "enginebay"
    if LOCALAI_BIN:
        site.command("backends", "install", f"ocifile://{built}.tar", check=True)
    else:  # This copy changes every mtime.
        shutil.copytree(built, site.backends / built.name, True, copy_function=shutil.copy)
    shutil.rmtree(checkout)
    yield site
    shutil.rmtree(folder)


@pytest.fixture
def package(site):
    """No test may change it, as it must also work where it is read-only."""
    folder = site.backends / "enginebay"

    def snapshot():
        return {path: path.lstat().st_mtime_ns for path in folder.rglob("*")}

    before = snapshot()
    yield folder
    assert snapshot() == before


@pytest.fixture
def bare_env(tmp_path):
    """A PATH with no Python and no compiler."""
    for name in ("bash", "sh", "dirname"):
        (tmp_path / name).symlink_to(shutil.which(name))
    return {"PATH": str(tmp_path), "HOME": str(tmp_path)}


@pytest.mark.packaging
def test_the_gguf_variant_is_small_and_serves_without_torch(checkout, tmp_path, bare_env):
    run("make", "package", "VARIANT=gguf", cwd=checkout)
    package = (checkout / "dist" / "enginebay").rename(tmp_path / "package")
    shutil.rmtree(checkout)
    assert sum(path.lstat().st_size for path in package.rglob("*")) < 500e6
    assert not list(package.glob(".venvs/*/lib/*/site-packages/torch"))
    write_llama(model := tmp_path / "model.gguf")
    with spawn_backend([str(package / "run.sh")], env=bare_env) as client:
        client.load(pb.ModelOptions(Model=str(model)))
        assert client.call("Predict", raw("Hi", Tokens=5, IgnoreEOS=True)).tokens == 5


@pytest.mark.packaging
class TestPackage:
    def test_it_has_torch_unchanged_and_no_development_tools(self, package):
        (libraries,) = package.glob(".venvs/*/lib/*/site-packages")
        assert not (libraries / "pytest").exists()
        files = [f for f in metadata.files("torch") if f.parts[0] == "torch" and f.suffix != ".pyc"]
        assert len(files) > 1000
        assert [f for f in files if not filecmp.cmp(f.locate(), libraries / f)] == []

    def test_it_serves_with_nothing_of_the_builders(self, package, bare_env):
        builders = [ROOT, Path(sys.executable).resolve(), Path(os.__file__).parent]
        check_serves([package / "run.sh"], package, avoiding=builders, env=bare_env)

    def test_doctor_and_register_work_from_inside(self, site, package, bare_env):
        run_sh = package / "run.sh"
        assert "No problems found" in run(run_sh, "doctor", cwd="/", env=bare_env)
        run(run_sh, "register", site.backends, "--replace-stock", cwd="/", env=bare_env)
        assert sorted(os.listdir(site.backends)) == ["enginebay", "transformers"]
        if LOCALAI_BIN:
            site.add_model("text", "transformers", SMOLLM)
            with site.run() as localai:
                assert localai.chat("text", QUESTION, max_tokens=7).content == ANSWER
        run(run_sh, "register", site.backends, "--undo", cwd="/", env=bare_env)
        assert os.listdir(site.backends) == ["enginebay"]

    @pytest.fixture
    def load(self, package, bare_env):
        with spawn_backend([str(package / "run.sh")], env=bare_env) as client:

            def load(model, **fields):
                client.load(pb.ModelOptions(Model=fetch(model), **fields))
                return client

            yield load

    def test_torch_generates(self, load):
        client = load(SMOLLM, Options=["cpu_kernels:off"])
        assert client.call("Predict", chat(QUESTION, Tokens=7)).message.decode() == ANSWER

    def test_it_sees(self, load):
        client = load(SMOLVLM, EngineArgs=json.dumps({"mm_processor_kwargs": SMALL_IMAGES}))
        question = chat(
            "What color is this? Answer in one word.", Images=[picture("red")], Tokens=4
        )
        assert b"red" in client.call("Predict", question).message.lower()

    def test_it_embeds(self, load):
        client = load(MINILM)
        cat, kitten, tax = (
            np.array(client.call("Embedding", pb.PredictOptions(Embeddings=text)).embeddings)
            for text in ("a cat", "a kitten", "income tax")
        )
        assert cat @ kitten > 0.7 > 0.3 > cat @ tax

    def test_it_reranks(self, load):
        request = pb.RerankRequest(query=QUESTION, documents=["Cats purr.", ANSWER])
        assert [each.index for each in load(CROSS_ENCODER).call("Rerank", request).results] == [
            1,
            0,
        ]
