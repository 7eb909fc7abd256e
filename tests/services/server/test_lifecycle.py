"""Loads, signals and deaths, on the scripted engine."""

import json
import os
import shlex
import signal
import socket
import subprocess
from pathlib import Path

import psutil
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc

from enginebay.services.localai import backend_pb2 as pb
from enginebay.services.localai.client import BackendClient, BackendError, free_address, spawned
from enginebay.services.server.parent_watch import read_interval
from tests.checkpoints import GRANITE
from tests.harness import (
    RUN_SH,
    Code,
    raw,
    refused,
    run_server,
    script,
    wait_until,
    wait_until_gone,
)

pytestmark = pytest.mark.long

ENDLESS = raw(script(" a", repeat=10**4, interval=0.05))
Status = health_pb2.HealthCheckResponse


def start_slow_load(server, folder):
    options = pb.ModelOptions(Model=folder, EngineArgs='{"load_seconds": 600}')
    load = server.future("LoadModel", options)
    wait_until(lambda: len(server.descendants()) == 2)
    return load, server.descendants()


def run_to_its_end(*args, env=None):
    command = [RUN_SH, "--engine", "scripted", *args]
    env = os.environ | (env or {})
    result = subprocess.run(command, capture_output=True, text=True, timeout=120, env=env)
    assert result.returncode != 0
    return result.stderr.splitlines()[-1]


def test_loads_replace_each_other_and_free_is_idempotent(tokenizer_only):
    with run_server() as server:
        request = health_pb2.HealthCheckRequest(service="enginebay.model")
        watch = health_pb2_grpc.HealthStub(server.channel).Watch(request)
        assert (server.state(), next(watch).status) == ("UNINITIALIZED", Status.NOT_SERVING)
        with refused(Code.FAILED_PRECONDITION, "model not loaded"):
            server.predict(raw("Hi"))

        server.load_model(tokenizer_only, {"text": "First"}, Seed=1)
        assert (server.state(), next(watch).status) == ("READY", Status.SERVING)
        first = server.engine_process()
        server.load_model(tokenizer_only, {"text": "First"}, Seed=2)
        with pytest.raises(BackendError, match="neither a folder nor a hub id"):
            server.load_model("no/such/model")
        assert server.engine_process() == first
        assert not any(
            "libtorch" in m.path for m in psutil.Process(server.process.pid).memory_maps()
        )

        stream = server.call("PredictStream", ENDLESS)
        next(stream)
        assert server.state() == "BUSY"
        server.load_model(tokenizer_only, {"text": "Second"})
        with refused(Code.ABORTED, "unloaded"):
            list(stream)
        assert not first.is_running()
        assert server.predict(raw("Hi")).message == "Second"
        assert [next(watch).status for _ in range(2)] == [Status.NOT_SERVING, Status.SERVING]

        assert server.call("Status").memory.total > 0
        assert server.call("Free").success
        assert server.call("Free").success
        assert (server.state(), server.descendants()) == ("UNINITIALIZED", [])
        watch.cancel()


def test_a_failed_or_cancelled_load_leaves_nothing_and_a_good_one_follows(tokenizer_only):
    with run_server() as server:
        faults = [
            ({"load_fault": "memory"}, "MemoryError"),
            ({"load_fault": "crash"}, "exited with status 70"),
            ({"intervall": 1}, "did you mean 'interval'"),
        ]
        for engine_args, words in faults:
            with pytest.raises(BackendError, match=words):
                server.load_model(tokenizer_only, engine_args)
            assert (server.state(), server.descendants()) == ("ERROR", [])

        load, children = start_slow_load(server, tokenizer_only)
        assert (server.call("Health").message, server.state()) == (b"OK", "BUSY")
        load.cancel()
        wait_until_gone(children)
        server.wait_for_state("UNINITIALIZED")

        load, children = start_slow_load(server, tokenizer_only)
        assert server.call("Free", timeout=5).success
        assert "cancelled" in load.result().message
        wait_until_gone(children)

        server.load_model(tokenizer_only)
        assert server.predict(raw(script("Fine"))).message == "Fine"


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT, signal.SIGKILL])
@pytest.mark.parametrize("stage", ["idle", "loading"])
def test_a_signal_before_serving_leaves_nothing(tokenizer_only, stage, number):
    with run_server() as server:
        _load, children = start_slow_load(server, tokenizer_only) if stage == "loading" else (0, [])
        scratch = [Path(c.cmdline()[-1]) for c in children if "enginebay-guard" in c.cmdline()]
        server.process.send_signal(number)
        assert server.process.wait(10) == (-number if number == signal.SIGKILL else 0)
        wait_until_gone(children)
        assert not any(folder.exists() for folder in scratch)


def test_sigterm_lets_short_requests_finish_and_cuts_long_ones(tokenizer_only):
    with run_server("--model", tokenizer_only) as server:
        children = server.descendants()
        short = server.call("PredictStream", raw(script(" a", repeat=20, interval=0.05)))
        long = server.call("PredictStream", ENDLESS)
        next(short), next(long)
        os.killpg(server.process.pid, signal.SIGTERM)
        assert list(short)[-1].tokens == 21
        with refused(Code.UNAVAILABLE):
            list(long)
        assert server.process.wait(10) == 0
        wait_until_gone(children, timeout=1)


def test_a_frozen_engine_does_not_outlive_a_killed_server(tokenizer_only):
    with run_server("--model", tokenizer_only) as server:
        children = server.descendants()
        server.engine_process().suspend()
        server.process.kill()
        wait_until_gone(children)


def test_the_server_exits_when_its_parent_dies():
    address = free_address()
    command = ["bash", "-c", f"{shlex.quote(RUN_SH)} --addr={address} & wait"]
    env = os.environ | {"LOCALAI_BACKEND_PARENT_WATCH_INTERVAL": "100ms"}
    with spawned(command, env=env) as parent, BackendClient(address) as client:
        client.wait_until_healthy(parent)
        servers = psutil.Process(parent.pid).children()
        parent.kill()
        wait_until_gone(servers)


@pytest.mark.parametrize(
    ("text", "seconds"),
    [("500ms", 0.5), ("2s", 2), ("1m30s", 90), ("3", 3), ("0.25", 0.25), ("", 2), ("soon", 2)],
)
def test_the_watch_interval(text, seconds):
    assert read_interval(text) == seconds


def test_a_port_in_use_is_the_last_line():
    with socket.create_server(("127.0.0.1", 0), reuse_port=True) as taken:
        address = f"127.0.0.1:{taken.getsockname()[1]}"
        assert f"{address}: the port is in use" in run_to_its_end("--addr", address)


def test_with_the_hub_unreachable_a_cached_model_loads_and_another_is_named(tokenizer_only):
    env = {"HF_ENDPOINT": f"http://{free_address()}"}
    with run_server("--model", GRANITE, env=env) as server:
        assert server.predict(raw(script("Cached"))).message == "Cached"
    last_line = run_to_its_end("--addr", free_address(), "--model", "acme/absent", env=env)
    assert "'acme/absent' is not a local folder and could not be fetched" in last_line


def test_the_log_has_one_line_for_each_request_and_no_text(tokenizer_only):
    with run_server("--model", tokenizer_only, "--log-format=json", "--log-level=debug") as server:
        answer = server.predict(raw(script("secret answer")))
        with refused(Code.INVALID_ARGUMENT):
            server.predict(raw("secret", Grammar="secret ::="))
        lines = [json.loads(line) for line in server.log.splitlines()]
        good, bad = (line for line in lines if line["message"] == "generate")
        assert (good["finish"], bad["finish"]) == ("stop", "invalid_argument")
        assert (good["tokens"], good["prompt_tokens"]) == (answer.tokens, answer.prompt_tokens)
        assert {"id", "ttft_ms", "total_ms"} < good.keys()
        assert "secret" not in server.log
