"""Spawns a backend and calls it over gRPC, as LocalAI does. This module is public API."""

import contextlib
import os
import signal
import socket
import subprocess
import time
from collections.abc import Iterator, Sequence
from typing import Any, Self

import grpc
from grpc_health.v1 import health_pb2, health_pb2_grpc

from ...common.grpc_auth import token_from_environment
from ..grpc.health import MODEL
from ..grpc.rpc import Stub
from . import backend_pb2 as pb

SERVICE = pb.DESCRIPTOR.services_by_name["Backend"]
CHANNEL_OPTIONS = (
    ("grpc.max_receive_message_length", -1),
    ("grpc.enable_http_proxy", 0),
    # A backend that was just spawned listens within a second; the default backoff starts there.
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 100),
)
STOP_SECONDS = 15


class BackendError(Exception):
    """The backend did not start, or did not load its model."""


class BackendClient:
    def __init__(self, address: str, token: str | None = None) -> None:
        token = token_from_environment() if token is None else token
        self.address = address
        self.channel = grpc.insecure_channel(address, CHANNEL_OPTIONS)
        self.metadata = [("authorization", f"Bearer {token}")] if token else []
        self._stub = Stub(self.channel, SERVICE)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.channel.close()

    def call(self, method: str, request: Any = None, **kwargs: Any) -> Any:
        """Call an RPC by name, and return its reply or stream. `request` is empty by default."""
        if request is None:
            request = getattr(pb, SERVICE.methods_by_name[method].input_type.name)()
        return getattr(self._stub, method)(request, metadata=self.metadata, **kwargs)

    def load(self, options: pb.ModelOptions) -> None:
        result = self.call("LoadModel", options)
        if not result.success:
            raise BackendError(result.message)

    def wait_until_loaded(self) -> None:
        """Wait for the model of a backend that was started with `--model` or `--config`."""
        request = health_pb2.HealthCheckRequest(service=MODEL)
        health: Any = health_pb2_grpc.HealthStub(self.channel)
        with contextlib.suppress(grpc.RpcError):
            for update in health.Watch(request):
                if update.status == update.SERVING:
                    return
        raise BackendError("the backend stopped before its model was loaded")

    def wait_until_healthy(self, process: subprocess.Popen[bytes], timeout: float = 60) -> None:
        deadline = time.monotonic() + timeout
        while process.poll() is None and time.monotonic() < deadline:
            try:
                self.call("Health", timeout=0.5, wait_for_ready=True)
                return
            except grpc.RpcError as error:
                if error.code() != grpc.StatusCode.DEADLINE_EXCEEDED:
                    raise
        raise BackendError(f"the backend did not start (exit status {process.returncode})")


def free_address() -> str:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return f"127.0.0.1:{probe.getsockname()[1]}"


@contextlib.contextmanager
def spawned(command: Sequence[str], **popen_args: Any) -> Iterator[subprocess.Popen[Any]]:
    """Run `command` in its own group; on the way out, SIGTERM to the group and then SIGKILL."""
    process = subprocess.Popen(command, stdin=subprocess.DEVNULL, process_group=0, **popen_args)
    try:
        yield process
    finally:
        for number in (signal.SIGTERM, signal.SIGKILL):
            if process.poll() is None:
                os.killpg(process.pid, number)
                with contextlib.suppress(subprocess.TimeoutExpired):
                    process.wait(STOP_SECONDS)


@contextlib.contextmanager
def spawn_backend(command: Sequence[str], **popen_args: Any) -> Iterator[BackendClient]:
    address = free_address()
    with (
        spawned([*command, "--addr", address], **popen_args) as process,
        BackendClient(address) as client,
    ):
        client.wait_until_healthy(process)
        yield client
