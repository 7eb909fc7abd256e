"""An engine that dies or hangs is restarted in place, on the scripted engine."""

import shutil

import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc

from enginebay.backends.process.supervisor import MAX_RESTARTS
from enginebay.services.localai.client import free_address
from tests.harness import (
    Code,
    raw,
    read_url,
    refused,
    run_server,
    script,
    wait_until,
    wait_until_gone,
)

pytestmark = pytest.mark.long

Status = health_pb2.HealthCheckResponse
FINE = raw(script("Fine"))


@pytest.mark.parametrize(("fault", "words"), [("crash", "status 70"), ("hang", "stall_timeout")])
def test_running_requests_fail_and_new_ones_wait(tokenizer_only, fault, words):
    http = free_address()
    with run_server("--model", tokenizer_only, "--http", http, "-o", "stall_timeout:3") as server:
        request = health_pb2.HealthCheckRequest(service="enginebay.model")
        watch = health_pb2_grpc.HealthStub(server.channel).Watch(request)
        assert next(watch).status == Status.SERVING
        children = server.descendants()
        with refused(Code.UNAVAILABLE, words):
            server.stream(raw(script("Half", fault=fault)))
        assert server.call("Health").message == b"OK"
        assert server.predict(FINE).message == "Fine"
        assert [next(watch).status for _ in range(2)] == [Status.NOT_SERVING, Status.SERVING]
        wait_until_gone(children)
        assert "is being restarted (1 of" in server.log
        metrics = read_url(f"http://{http}/metrics").decode()
        assert "enginebay_engine_restarts_total 1.0" in metrics
        assert "enginebay_engine_up 1.0" in metrics
        watch.cancel()


def test_a_request_that_the_dead_engine_never_read_runs_on_the_next(tokenizer_only):
    with run_server("--model", tokenizer_only) as server:
        engine = server.engine_process()
        engine.suspend()
        reply = server.future("Predict", FINE)
        server.wait_for_state("BUSY")
        engine.kill()
        assert reply.result().message == b"Fine"


def test_requests_without_output_survive_even_one_that_kills_every_engine(tokenizer_only):
    with run_server("--model", tokenizer_only) as server:
        server.predict(FINE)
        queued = [
            server.future("Predict", raw(script("Fine", interval=2), Tokens=1)) for _ in range(2)
        ]
        server.wait_for_state("BUSY")
        with refused(Code.UNAVAILABLE, "status 70"):
            server.predict(raw(script(fault="crash")))
        assert [reply.result().message for reply in queued] == [b"Fine"] * 2


def test_the_server_exits_once_the_engine_has_died_too_often(tokenizer_only):
    with run_server("--model", tokenizer_only) as server:
        for _ in range(MAX_RESTARTS + 1):
            with refused(Code.UNAVAILABLE, "status 70"):
                server.predict(raw(script(fault="crash")))
        assert server.process.wait(30) == 1
        assert "status 70; 5 restarts did not help" in server.log.splitlines()[-1]


def test_the_server_exits_if_changed_files_no_longer_load(tokenizer_only, tmp_path):
    folder = shutil.copytree(tokenizer_only, tmp_path / "model")
    with run_server("--model", str(folder)) as server:
        (folder / "tokenizer.json").unlink()
        with refused(Code.UNAVAILABLE, "tokenizer.json changed"):
            server.predict(FINE)
        assert server.process.wait(30) == 1
        assert "no longer load" in server.log.splitlines()[-1]


def test_free_ends_a_restart_and_the_requests_that_wait_for_it(tokenizer_only):
    with run_server() as server:
        server.load_model(tokenizer_only, {"load_seconds": 3})
        server.engine_process().kill()
        wait_until(lambda: "is being restarted" in server.log)
        assert server.state() == "BUSY"
        waiting = server.future("Predict", FINE)
        assert server.call("Free").success
        assert waiting.code() in (Code.ABORTED, Code.FAILED_PRECONDITION)
        assert (server.state(), server.descendants()) == ("UNINITIALIZED", [])
