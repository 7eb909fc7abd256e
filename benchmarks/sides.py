"""Starts the things that are compared."""

import contextlib
import json
import os
import socket
import subprocess
import tempfile
import time
import urllib.request
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import msgspec
import uvloop

from enginebay.common.config.hub import locate
from enginebay.services.bench.clients import connect
from enginebay.services.bench.load import run_load
from enginebay.services.bench.summary import Summary
from enginebay.services.bench.workload import Job
from enginebay.services.localai.client import BackendClient, free_address, spawned

from .compare import Side

ROOT = Path(__file__).parent.parent
SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
CONTEXT = 2048
THREADS = len(os.sched_getaffinity(0))
QUIET = {
    "LOCALAI_GRPC_AUTH_TOKEN": "",
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "SGLANG_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
}


def is_installed(engine: str) -> bool:
    return (ROOT / ".venvs" / engine).exists()


def environment(engine: str, threads: int | None = None) -> dict[str, str]:
    """The variables that run.sh gives the engine, so that its other sides are set up alike."""
    home = ROOT / ".venvs" / engine
    given = os.environ | QUIET | {"PATH": f"{home / 'bin'}:{os.environ['PATH']}"}
    given |= {"OMP_NUM_THREADS": str(threads)} if threads else {}
    script = 'set -a; [[ ! -f $0 ]] || source "$0"; env -0'
    listing = subprocess.check_output(["bash", "-c", script, home / "enginebay.env"], env=given)
    return dict(entry.split("=", 1) for entry in listing.decode().split("\0") if entry)


def default_arguments(env: Mapping[str, str]) -> dict[str, Any]:
    return json.loads(env.get("ENGINEBAY_ENGINE_ARGS") or "{}")


def remote(target: str, pid: int) -> Side:
    async def run(jobs: list[Job], concurrency: int) -> Summary:
        async with connect(target) as client:
            return Summary.of(await run_load(client, jobs, concurrency=concurrency, pid=pid))

    return Side(pid, lambda jobs, concurrency: uvloop.run(run(jobs, concurrency)))


@contextlib.contextmanager
def backend(
    engine: str,
    *flags: str,
    env: Mapping[str, str] | None = None,
    model: str = SMOLLM,
    root: Path = ROOT,
    **args: Any,
) -> Iterator[tuple[BackendClient, int]]:
    address = free_address()
    command = [str(root / "run.sh"), "--engine", engine, "--addr", address, "--model", model]
    command += ["--engine-args", json.dumps({"max_model_len": CONTEXT} | args), *flags]
    with (
        logged(command, env or os.environ | QUIET) as process,
        BackendClient(address, "") as client,
    ):
        client.wait_until_healthy(process)
        client.wait_until_loaded()
        yield client, process.pid


@contextlib.contextmanager
def enginebay(engine: str, *flags: str, **args: Any) -> Iterator[Side]:
    with backend(engine, *flags, **args) as (client, pid):
        yield remote(client.address, pid)


@contextlib.contextmanager
def http_server(command: Sequence[str], env: Mapping[str, str]) -> Iterator[Side]:
    """An OpenAI server whose command takes --host and --port."""
    host, port = free_address().split(":")
    with logged([*command, "--host", host, "--port", port], env) as process:
        while not _is_healthy(f"http://{host}:{port}/health"):
            if process.poll() is not None:
                raise RuntimeError(f"{command[0]} exited with status {process.returncode}")
            time.sleep(0.5)
        yield remote(f"http://{host}:{port}", process.pid)


@contextlib.contextmanager
def in_process(name: str, env: Mapping[str, str], **args: Any) -> Iterator[Side]:
    """A class of `baselines.in_process`, which times itself, so that no transport is counted."""
    ours, theirs = socket.socketpair()
    command = ["python", "-m", "benchmarks.baselines.in_process", str(theirs.fileno())]
    command += [name, str(locate(SMOLLM)), json.dumps(args)]
    with ours, logged(command, env, pass_fds=[theirs.fileno()]) as process:
        theirs.close()
        answers = ours.makefile("rb")

        def run(jobs: list[Job], concurrency: int) -> Summary:
            ours.sendall(msgspec.json.encode((jobs, concurrency)) + b"\n")
            return msgspec.json.decode(answers.readline(), type=Summary)

        yield Side(process.pid, run)


@contextlib.contextmanager
def bare_grpc(interval: float) -> Iterator[Side]:
    address = free_address()
    command = ["python", "-m", "benchmarks.baselines.bare_grpc", address, str(interval)]
    env = environment("transformers")
    with logged(command, env) as process, BackendClient(address, "") as client:
        client.wait_until_healthy(process)
        yield remote(address, process.pid)


@contextlib.contextmanager
def logged(
    command: Sequence[str], env: Mapping[str, str], **popen_args: Any
) -> Iterator[subprocess.Popen[bytes]]:
    """Its output is shown only if something goes wrong."""
    with (
        tempfile.NamedTemporaryFile() as log,
        spawned(command, cwd=ROOT, env=env, stdout=log, stderr=log, **popen_args) as process,
    ):
        try:
            yield process
        except Exception as error:
            tail = Path(log.name).read_text(errors="replace")[-3000:]
            error.add_note(f"The output of {' '.join(command[:3])} ends:\n{tail}")
            raise


def _is_healthy(url: str) -> bool:
    try:
        with urllib.request.urlopen(url, timeout=60):
            return True
    except OSError:
        return False
