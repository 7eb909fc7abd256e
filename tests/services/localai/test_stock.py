"""The hand-over, over real gRPC, from an entry that `register` wrote to a stand-in backend."""

import contextlib
import json
import os
import queue
import shlex
import shutil
import signal
import sys
from pathlib import Path

import pytest

from enginebay.common.errors import LoadError
from enginebay.services.cli.register import register
from enginebay.services.localai import backend_pb2 as pb
from enginebay.services.localai.client import BackendError, free_address, spawned
from enginebay.services.localai.handover import stock
from enginebay.services.localai.registration.backends_dir import BackendsDir
from tests.checkpoints import GRANITE, fetch
from tests.gguf_files import write_gguf, write_llama
from tests.harness import RUN_SH, Code, Server, chat, refused, script, wait_until, wait_until_gone

MUSIC = "MusicgenForConditionalGeneration"
TOKEN = "sesame"
# Like a stock run.sh, it looks for its helpers, notes its path in its venv, and imports a module.
STOCK_RUN_SH = f"""#!/bin/bash
cd $(dirname $0)
[ -d common ] || [ -d ../common ] || exit 1
echo "home = $PWD/python" > venv/pyvenv.cfg
exec {shlex.quote(sys.executable)} -c 'import stand_in; stand_in.main()' "$@"
"""


def contents(folder):
    return {p: (p.lstat().st_mode, p.is_file() and p.read_bytes()) for p in folder.rglob("*")}


class Site:
    """A backends folder with a gallery's transformers, after `register --replace-stock`."""

    def __init__(self, path):
        self.path, self.backends = path, path / "my backends"
        build, meta = self.backends / "cuda12-transformers", self.backends / "transformers"
        (build / "venv").mkdir(parents=True)
        (build / "venv/pyvenv.cfg").write_text("home = /builder/python\n")
        (build / "stand_in.py").write_text(Path(__file__).with_name("stand_in.py").read_text())
        (build / "run.sh").write_text(STOCK_RUN_SH)
        (build / "run.sh").chmod(0o755)
        (build / "metadata.json").write_text(json.dumps({"alias": "transformers"}))
        (self.backends / "common").mkdir()
        meta.mkdir()
        fields = {"name": "transformers", "meta_backend_for": build.name}
        (meta / "metadata.json").write_text(json.dumps(fields))
        self.before = contents(self.backends)
        self.folder = BackendsDir(self.backends)
        self.stock = self.folder.move_aside([build, meta]) / build.name
        self.folder.add("transformers", [RUN_SH, "--engine", "scripted"], path)
        self.entry = meta

    @property
    def events(self):
        events = self.path / "events"
        return events.read_text().split() if events.exists() else []

    @contextlib.contextmanager
    def run(self, cwd=None):
        address, log_path = free_address(), self.path / "log"
        env = os.environ | {"STAND_IN_EVENTS": str(self.path / "events")}
        env.pop("PYTHONDONTWRITEBYTECODE", None)
        command = [self.entry / "run.sh", "--addr", address, "--api-key", TOKEN]
        with (
            log_path.open("wb") as log,
            spawned(command, env=env, cwd=cwd or self.path, stdout=log, stderr=log) as process,
            Server(address, TOKEN, process, log_path) as server,
        ):
            server.wait_until_healthy(process)
            yield server


@pytest.fixture
def site(tmp_path):
    return Site(tmp_path)


@pytest.fixture(scope="module")
def shared_site(tmp_path_factory):
    return Site(tmp_path_factory.mktemp("handover"))


@pytest.fixture(scope="module")
def server(shared_site):
    with shared_site.run() as server:
        server.load_model("music", Type=MUSIC)
        yield server


def call(server, name, data=b"", metadata=(), **kwargs):
    method = server.channel.unary_unary(f"/backend.Backend/{name}")
    return method.future(data, metadata=[*server.metadata, *metadata], **kwargs)


def report(server, **kwargs):
    return json.loads(call(server, "Report", **kwargs).result())


@pytest.mark.parametrize("name", ["TTS", "SoundGeneration", "Predict"])
@pytest.mark.parametrize("size", [0, 9, 20 << 20])
def test_bytes_headers_and_trailers_arrive_unread(server, name, size):
    done = call(server, name, b"\xff" * size)  # No protobuf parser would take these.
    assert done.result() == b"\xff" * size
    assert ("header", "first") in done.initial_metadata()
    assert ("trailer-bin", b"\xff") in done.trailing_metadata()


def test_both_sides_may_stream_and_an_error_keeps_its_status(server):
    requests = queue.Queue()
    method = server.channel.stream_stream("/backend.Backend/TTS")
    replies = method(iter(requests.get, None), metadata=server.metadata)
    for data in (b"one", b"", b"two"):
        requests.put(data)
        assert next(replies) == data
    requests.put(b"fail")
    with refused(Code.DATA_LOSS, "lost: é"):
        next(replies)
    assert ("trailer-bin", b"\xff") in replies.trailing_metadata()
    requests.put(None)


def test_a_refusal_that_overtakes_the_request_keeps_its_status(server):
    codes = {call(server, "Status", b"x" * 200_000).code() for _ in range(40)}
    assert codes == {Code.UNIMPLEMENTED}


def test_the_token_metadata_and_deadline_carry_through(server, shared_site):
    facts = report(server, metadata=[("trace", "7")], timeout=500)
    assert facts["metadata"]["authorization"] == f"Bearer {TOKEN}"
    assert facts["env"]["LOCALAI_GRPC_AUTH_TOKEN"] == TOKEN
    assert facts["metadata"]["trace"] == "7"
    assert 400 < facts["seconds"] < 510
    assert Path(facts["cwd"]) == shared_site.stock
    assert str(Path(sys.prefix, "bin")) not in facts["env"]["PATH"].split(":")
    assert server.call("Health").message == b"stock"
    server.wait_until_loaded()
    with refused(Code.UNAUTHENTICATED):
        server.channel.unary_unary("/backend.Backend/Report")(b"")


def test_a_cancel_reaches_the_stock_backend(server, shared_site):
    hanging = call(server, "Hang")
    wait_until(lambda: shared_site.events == ["hanging"])
    hanging.cancel()
    wait_until(lambda: shared_site.events == ["hanging", "cancelled"])
    assert "Traceback" not in server.log


def test_loading_the_same_model_again_keeps_the_process(server):
    processes = server.descendants()
    server.load_model("music", Type=MUSIC)
    assert server.descendants() == processes


def test_unknown_fields_are_passed_on_and_free_ends_open_calls(site):
    # Field 999 is one that a later LocalAI might send.
    options = pb.ModelOptions(Model="m", Quantization="xpu_4bit").SerializeToString()
    options += b"\xb8\x3e\x01"
    with site.run(cwd=site.entry) as server:
        assert pb.Result.FromString(call(server, "LoadModel", options).result()).success
        assert report(server)["options"] == options.hex()
        processes = server.descendants()
        hanging = call(server, "Hang")
        wait_until(lambda: site.events)
        assert server.call("Free").success
        assert (site.events, server.state()) == (["hanging", "freed"], "UNINITIALIZED")
        assert hanging.code() == Code.ABORTED
        wait_until_gone(processes, timeout=0)


@pytest.mark.long
def test_served_and_handed_over_models_replace_each_other(site):
    (site.path / "config.json").write_text(json.dumps({"architectures": ["VitsModel"]}))
    with site.run() as server:
        options = ["max_new_tokens:3072", "guidance_scale:3.0", "temperature:1.8", "top_k:45"]
        server.load_model("no type", ModelFile=str(site.path), Options=options)
        first = server.descendants()
        with pytest.raises(BackendError, match="neither a folder"):
            server.load_model("/no/such/folder")
        assert b"no type" in bytes.fromhex(report(server)["options"])
        server.load_model("granite", ModelFile=fetch(GRANITE, weights=False))
        wait_until_gone(first, timeout=0)
        assert server.predict(chat(script("Hello"))).message == "Hello"
        engine = server.engine_process()
        server.load_model("music", Type=MUSIC)
        wait_until_gone([engine], timeout=0)
        assert server.call("Health").message == b"stock"


@pytest.mark.long
def test_a_failed_load_says_why_and_leaves_nothing_running(site):
    with site.run() as server:
        with pytest.raises(BackendError, match=r"^no weights$"):
            server.load_model("refuses", Type=MUSIC)
        with refused(Code.OUT_OF_RANGE, "no room"):
            server.load_model("raises", Type=MUSIC)
        with pytest.raises(BackendError, match=r"exited with status 3.*out of memory"):
            server.load_model("crashes", Type=MUSIC)
        (site.stock / "run.sh").write_text("#!/bin/sh\necho 'No module named torch' >&2; exit 1")
        with pytest.raises(BackendError, match=r"cuda12-transformers.*No module named torch"):
            server.load_model("music", Type=MUSIC)
        (site.stock / "run.sh").write_text("#!/no/such/shell\n")
        with pytest.raises(BackendError, match="cannot start the stock backend"):
            server.load_model("music", Type=MUSIC)
        (site.stock / "run.sh").unlink()
        with pytest.raises(BackendError, match=r"music.*`local-ai backends install transformers`"):
            server.load_model("music", Type=MUSIC)
        assert server.state() == "ERROR"
        wait_until_gone(server.descendants())


@pytest.mark.long
@pytest.mark.parametrize("ending", ["cancel", "Free"])
def test_a_load_that_is_given_up_ends_the_stock_backend(site, ending):
    with site.run() as server:
        loading = server.future("LoadModel", pb.ModelOptions(Model="hangs", Type=MUSIC))
        wait_until(lambda: "hanging" in site.events)
        assert (server.call("Health").message, server.state()) == (b"OK", "BUSY")
        processes = server.descendants()
        if ending == "cancel":
            loading.cancel()
        else:
            server.call("Free")
            assert "cancelled" in loading.result().message
        wait_until_gone(processes)


@pytest.mark.long
def test_the_server_exits_with_a_stock_backend_that_dies(site):
    with site.run() as server:
        server.load_model("music", Type=MUSIC)
        processes = server.descendants()
        with refused(Code.UNAVAILABLE, "cuda12-transformers exited with status 3", "out of memory"):
            call(server, "Crash").result()
        assert server.process.wait(30) == 1
        assert "out of memory" in server.log.splitlines()[-1]
        wait_until_gone(processes)


@pytest.mark.long
@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_nothing_outlives_the_server(site, number):
    with site.run() as server:
        server.load_model("music", Type=MUSIC)
        processes = server.descendants()
        assert len(processes) == 3  # The group's guard, the backend and its worker.
        hanging = call(server, "Hang")
        wait_until(lambda: site.events)
        server.process.send_signal(number)
        assert hanging.code() in (Code.UNAVAILABLE, Code.CANCELLED)
        assert server.process.wait(30) == (0 if number == signal.SIGTERM else -number)
        wait_until_gone(processes)


async def test_a_backend_that_never_listens_is_given_up(tmp_path, monkeypatch):
    monkeypatch.setattr(stock, "START_SECONDS", 0.3)
    (tmp_path / "run.sh").write_text("exec sleep 600")  # Not executable, which LocalAI allows.
    with pytest.raises(LoadError, match=r"did not listen within 0\.3 s"):
        await stock.StockBackend.start(tmp_path, pb.ModelOptions(), "", ())


# The entry's run.sh as each release wrote it. The rest of the record has never changed.
HEAD = """#!/bin/sh
# Written by `enginebay register`; `enginebay register --undo` removes it.
export PATH=/old/.venvs/transformers/bin:"$PATH"
"""
RELEASED = {
    "f33cbd4": HEAD,
    "7f9244a": HEAD
    + 'export ENGINEBAY_BACKENDS_DIR="${ENGINEBAY_BACKENDS_DIR-$(dirname "$0")/..}"\n',
}


@pytest.mark.parametrize("release", RELEASED)
def test_a_folder_that_a_release_registered_works_and_undoes_byte_for_byte(site, release):
    assert site.stock == site.backends / ".enginebay/aside/1/cuda12-transformers"
    for folder in (site.entry, site.backends / ".enginebay"):
        (folder / "enginebay.json").write_text('{"format": 1}\n')
    command = shlex.join([RUN_SH, "--engine", "scripted"])
    (site.entry / "run.sh").write_text(f'{RELEASED[release]}exec {command} "$@"\n')
    with site.run(cwd=site.entry) as server:
        server.load_model("music", Type=MUSIC)
        assert report(server)["cwd"] == str(site.stock)
    assert "aside" in (site.stock / "venv/pyvenv.cfg").read_text()
    register(site.backends, undo=True)
    assert contents(site.backends) == site.before


def test_a_gguf_file_that_is_not_served_goes_to_llama_cpp(site):
    stock = shutil.copytree(site.stock, site.backends / "cpu-llama-cpp")
    (stock / "metadata.json").write_text(json.dumps({"alias": "llama-cpp"}))
    site.folder.add("transformers", [RUN_SH], site.path)
    with site.run() as server:
        server.load_model("m", ModelFile=str(write_gguf(site.path / "m.bin", "rwkv7")))
        assert report(server)["cwd"] == str(stock)
        # Only the engine's process finds that it has no kernels for this one.
        llama = str(write_llama(site.path / "llama.gguf"))
        server.load_model("llama", {"cpu_kernels": "off"}, ModelFile=llama)
        assert b"llama.gguf".hex() in report(server)["options"]
