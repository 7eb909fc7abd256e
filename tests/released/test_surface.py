"""A program written against the last release still works. Only a removal fails these tests."""

import shutil
import subprocess
import sys
from pathlib import Path

import grpc
import pytest
import urllib3

from tests.checkpoints import GRANITE, fetch
from tests.harness import ROOT, Code
from tests.released import surface
from tests.services.http.support import AUTH, run_http

HERE = Path(__file__).parent
RPCS = {
    "backend.Backend": """Health Predict PredictStream Embedding Rerank Score TokenClassify
        TokenizeString Detokenize Status GetMetrics""",
    "trtllm.TrtllmService": """Generate Abort Embed HealthCheck GetModelInfo GetServerInfo
        GetTokenizer""",
    "enginebay.v1.Completion": "Complete",
    "grpc.health.v1.Health": "Check",
}
ROUTES = {
    "POST": ("/v1/chat/completions", "/v1/completions", "/v1/embeddings", "/v1/rerank"),
    "GET": ("/v1/models", "/v1/models/org/name", "/health", "/metrics"),
}


@pytest.fixture(scope="module")
def server():
    model = "--model", fetch(GRANITE, weights=False), "--name", "org/name"
    with run_http("--router", *model) as server:
        yield server


def test_nothing_that_was_released_is_gone():
    released = (HERE / "surface.txt").read_text().splitlines()
    assert {line.split()[0] for line in released} == {
        *("command", "option", "variable", "rpc", "field", "python")
    }
    assert sorted(set(released) - set(surface.describe())) == []


def test_each_rpc_has_a_handler(server):
    def has_handler(path):
        try:
            list(server.channel.unary_stream(path)(b"", metadata=server.metadata))
        except grpc.RpcError as error:
            return error.code() != Code.UNIMPLEMENTED or "Method not found" not in error.details()
        return True

    paths = [f"/{service}/{name}" for service, names in RPCS.items() for name in names.split()]
    assert [path for path in paths if not has_handler(path)] == []
    assert not has_handler("/backend.Backend/Nothing")


def test_each_route_has_a_handler(server):
    def has_handler(method, path):
        url = f"http://{server.http_address}{path}"
        return urllib3.request(method, url, json={}, headers=AUTH).status not in (404, 405)

    assert [
        p for method, paths in ROUTES.items() for p in paths if not has_handler(method, p)
    ] == []
    assert not has_handler("POST", "/v1/nothing")


def test_the_command_line_runs_as_a_module():
    command = [sys.executable, "-m", "enginebay.services.cli", "--version"]
    assert subprocess.check_output(command, text=True).startswith("enginebay ")


@pytest.mark.long
def test_the_released_demo_runs_unchanged(tmp_path):
    """`demo.py` here is the release's `examples/demo.py`, and is never edited."""
    (tmp_path / "examples").mkdir()
    (tmp_path / "run.sh").symlink_to(ROOT / "run.sh")
    demo = shutil.copy(HERE / "demo.py", tmp_path / "examples")
    done = subprocess.run([sys.executable, demo], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-4000:]
    assert "multiply(" in done.stdout and "7006652" in done.stdout
