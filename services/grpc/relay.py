"""Forwards calls to another gRPC server as bytes, so it needs to know none of their messages."""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable, Iterator
from concurrent.futures import CancelledError, ThreadPoolExecutor
from functools import partial
from typing import Any

import grpc

from .rpc import reporting_errors

Forward = Callable[[str, Any], Awaitable[None]]
"""Answers a call, given its method's full name and its context."""


class RelayInterceptor(grpc.aio.ServerInterceptor):
    """Gives a call to whatever `route` returns for its method, or else to the server's handler."""

    def __init__(self, route: Callable[[str], Forward | None]) -> None:
        self._route = route

    async def intercept_service(
        self, continuation: Callable[[Any], Awaitable[Any]], handler_call_details: Any
    ) -> Any:
        method = handler_call_details.method
        if (forward := self._route(method)) is None:
            return await continuation(handler_call_details)
        # On the wire every kind of RPC is a pair of streams.
        return grpc.stream_stream_rpc_method_handler(reporting_errors(partial(forward, method)))


async def relay(channel: grpc.Channel, method: str, context: Any) -> tuple[grpc.StatusCode, str]:
    """Repeat a call on `channel`, with its metadata, deadline and cancel, and return its status.

    The channel is a blocking one. If a server refuses a call while its request is being written,
    grpc.aio reports INTERNAL in place of the server's status, and LocalAI acts on UNIMPLEMENTED.
    """
    loop = asyncio.get_running_loop()
    call: Any = channel.stream_stream(method)(
        _read_requests(context, loop),
        timeout=context.time_remaining(),
        metadata=tuple(context.invocation_metadata()),
    )
    # A call may wait for minutes, so it has its own thread and holds none of a shared pool's.
    thread = ThreadPoolExecutor(1, "relay")
    try:
        if headers := await loop.run_in_executor(thread, call.initial_metadata):
            await context.send_initial_metadata(tuple(headers))
        with contextlib.suppress(grpc.RpcError):
            while (reply := await loop.run_in_executor(thread, next, call, None)) is not None:
                await context.write(reply)
        context.set_trailing_metadata(tuple(call.trailing_metadata() or ()))
        return call.code(), call.details() or ""
    finally:
        call.cancel()
        thread.shutdown(wait=False)


def _read_requests(context: Any, loop: asyncio.AbstractEventLoop) -> Iterator[bytes]:
    """gRPC runs this on a thread, and asks for each message once it has sent the one before."""

    async def read() -> Any:
        return await context.read()

    with contextlib.suppress(grpc.aio.BaseError, CancelledError):  # The call is over.
        while isinstance(data := asyncio.run_coroutine_threadsafe(read(), loop).result(), bytes):
            yield data
