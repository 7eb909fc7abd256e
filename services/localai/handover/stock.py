"""One of LocalAI's stock backends, run as our child for a model that we do not serve."""

import asyncio
import contextlib
import os
import sys
import threading
from pathlib import Path
from typing import Any, Self

import grpc

from ....backends.process.group import ProcessGroup
from ....common.cache import cache_folder
from ....common.errors import EngineDead, Interrupted, LoadError
from ....common.grpc_auth import TOKEN_VARIABLE
from ...grpc.relay import relay
from ...grpc.rpc import Stub
from .. import backend_pb2 as pb
from ..client import CHANNEL_OPTIONS, SERVICE, free_address
from ..registration import moved_backend
from ..registration.backends_dir import BACKENDS_VARIABLE, RUN_FILE, is_set_aside

START_SECONDS = 180.0
"""LocalAI waits 40 s for a backend to listen. A first start here also compiles its bytecode."""
FREE_SECONDS = 2.0
POLL_SECONDS = 0.1
MAX_QUOTED_BYTES = 500


class StockLoadError(LoadError):
    """The stock backend's own answer to LoadModel, which is passed on as it is."""

    def __init__(self, message: str, code: grpc.StatusCode = grpc.StatusCode.OK) -> None:
        super().__init__(message)
        self.code = code


class StockBackend:
    def __init__(self, folder: Path, options: pb.ModelOptions, token: str) -> None:
        self.options = options
        self._name = f"the stock backend {folder.name}"
        self._last_line = ""
        self._is_closed = False
        if is_set_aside(folder):
            moved_backend.prepare(folder)
        address = free_address()
        # As LocalAI starts it, but without its chmod, which --undo would have to take back.
        shell = [] if os.access(folder / RUN_FILE, os.X_OK) else ["bash"]
        argv = [*shell, f"./{RUN_FILE}", "--addr", address]
        reader, writer = os.pipe()
        self._copier = threading.Thread(target=self._copy_stderr, args=[reader], daemon=True)
        self._copier.start()
        try:
            self._group = ProcessGroup(
                argv, cwd=folder, env=_environment(folder, token), stderr=writer
            )
        except OSError as error:
            raise LoadError(f"cannot start {self._name}: {error}; install it again") from None
        finally:
            os.close(writer)
        self._relay_channel = grpc.insecure_channel(address, CHANNEL_OPTIONS)
        self._channel = grpc.aio.insecure_channel(address, CHANNEL_OPTIONS)
        self._stub = Stub(self._channel, SERVICE)

    @classmethod
    async def start(cls, folder: Path, options: pb.ModelOptions, token: str, metadata: Any) -> Self:
        """Start the backend in `folder` and load the model. A failure leaves nothing running."""
        backend = cls(folder, options, token)
        try:
            await backend._wait_until_listening()
            await backend._load(metadata)
        except BaseException:
            await backend.close()
            raise
        return backend

    async def forward(self, method: str, context: Any) -> None:
        code, details = await relay(self._relay_channel, method, context)
        if self._is_closed and code in (grpc.StatusCode.UNAVAILABLE, grpc.StatusCode.CANCELLED):
            raise Interrupted("the model was unloaded during this request")
        if cause := await self._death_behind(code):
            raise EngineDead(cause)
        context.set_code(code)
        context.set_details(details)

    async def free(self, metadata: Any) -> None:
        """Let the backend tidy up before it is ended. The stock transformers has no Free."""
        with contextlib.suppress(grpc.RpcError):
            await self._stub.Free(pb.HealthMessage(), metadata=metadata, timeout=FREE_SECONDS)

    async def wait_dead(self) -> str:
        while not self._group.has_exited():
            await asyncio.sleep(POLL_SECONDS)
        return await self._describe_exit()

    async def close(self) -> None:
        self._is_closed = True
        await asyncio.shield(self._group.kill())  # A cancel must not leave it half ended.
        await self._channel.close()
        self._relay_channel.close()

    async def _wait_until_listening(self) -> None:
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(START_SECONDS):
                while self._channel.get_state(True) != grpc.ChannelConnectivity.READY:
                    if self._group.has_exited():
                        raise LoadError(f"{await self._describe_exit()}; install it again")
                    await asyncio.sleep(POLL_SECONDS)
                return
        raise LoadError(f"{self._name} did not listen within {START_SECONDS:g} s{self._quote()}")

    async def _load(self, metadata: Any) -> None:
        try:
            # Protobuf keeps the fields that our backend.proto lacks, and sends them on.
            result = await self._stub.LoadModel(self.options, metadata=metadata)
        except grpc.aio.AioRpcError as error:
            if cause := await self._death_behind(error.code()):
                raise LoadError(cause) from None
            raise StockLoadError(error.details() or "", error.code()) from None
        if not result.success:
            raise StockLoadError(result.message)

    async def _death_behind(self, code: grpc.StatusCode) -> str | None:
        """How the backend ended, if that is why a call has this status."""
        if code != grpc.StatusCode.UNAVAILABLE:
            return None
        cause = await self._describe_exit()
        return cause if self._group.has_exited() else None

    async def _describe_exit(self) -> str:
        cause = await self._group.describe_exit(self._name)
        await asyncio.to_thread(self._copier.join, POLL_SECONDS)
        return cause + self._quote()

    def _quote(self) -> str:
        return f" (its last output: {self._last_line})" if self._last_line else ""

    def _copy_stderr(self, reader: int) -> None:
        """LocalAI quotes the last line of a backend that fails, so our errors do the same."""
        with open(reader, "rb", buffering=0) as pipe:
            tail = b""
            while chunk := pipe.read(1 << 16):
                with contextlib.suppress(OSError):
                    sys.stderr.buffer.write(chunk)
                    sys.stderr.buffer.flush()
                tail = (tail + chunk)[-MAX_QUOTED_BYTES:]
                self._last_line = tail.decode(errors="replace").strip().rpartition("\n")[2]


def _environment(folder: Path, token: str) -> dict[str, str]:
    """LocalAI's environment, without the tools of ours that run.sh put on the PATH."""
    tools = Path(sys.prefix, "bin") if sys.prefix != sys.base_prefix else None
    path = [entry for entry in os.get_exec_path() if Path(entry) != tools]
    environment = os.environ | {"PATH": os.pathsep.join(path), TOKEN_VARIABLE: token}
    # Should the backend be a wrapper around Enginebay, that must not hand over in its turn.
    environment[BACKENDS_VARIABLE] = ""
    if is_set_aside(folder):  # --undo must find the folder as it was.
        environment.setdefault("PYTHONPYCACHEPREFIX", str(cache_folder() / "stock-bytecode"))
    return environment
