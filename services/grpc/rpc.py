"""Binds protobuf services to Python objects, and is the one edge where errors become statuses."""

import asyncio
import logging
import traceback
from collections.abc import AsyncGenerator, Awaitable, Callable
from contextlib import AbstractAsyncContextManager, aclosing
from functools import partial
from typing import Any
from urllib.parse import unquote

import grpc
from google.protobuf.descriptor import ServiceDescriptor
from google.protobuf.message_factory import GetMessageClass

from ...common.errors import EnginebayError
from ...common.logs import log_refusal
from ..hosting.host import ModelHost
from .intake import Intake

log = logging.getLogger(__name__)

# A status travels in trailers, and clients drop those that pass 8 KiB once percent-encoded.
MAX_STATUS_BYTES = 2000

Receive = Callable[[Any], AbstractAsyncContextManager[Any]]


def add_service(
    server: grpc.aio.Server, service: ServiceDescriptor, servicer: object, host: ModelHost
) -> str:
    """Serve the methods that `servicer` has, and return the service's full name.

    A method takes (request, context). It is a coroutine, or an async generator if it streams.
    """
    intake, handlers = Intake(host), {}
    for method in service.methods:
        if (call := getattr(servicer, method.name, None)) is None:
            continue
        # On the wire one message is a stream of one. As a stream, it is read only when we ask.
        receive = partial(intake.receive, kind=GetMessageClass(method.input_type))
        serialize = GetMessageClass(method.output_type).SerializeToString
        handlers[method.name] = (
            grpc.stream_stream_rpc_method_handler(_streaming(call, receive), None, serialize)
            if method.server_streaming
            else grpc.stream_unary_rpc_method_handler(_unary(call, receive), None, serialize)
        )
    server.add_generic_rpc_handlers(
        [grpc.method_handlers_generic_handler(service.full_name, handlers)]
    )
    return service.full_name


def peer_host(context: Any) -> str:
    """gRPC writes a peer as `ipv4:127.0.0.1:PORT` or `ipv6:%5B::1%5D:PORT`."""
    return unquote(context.peer()).partition(":")[2].rpartition(":")[0].strip("[]")


class Stub:
    """A client for `service` on a blocking or an asyncio channel, with one attribute a method."""

    def __init__(self, channel: Any, service: ServiceDescriptor) -> None:
        self._calls = {
            method.name: (channel.unary_stream if method.server_streaming else channel.unary_unary)(
                f"/{service.full_name}/{method.name}",
                request_serializer=GetMessageClass(method.input_type).SerializeToString,
                response_deserializer=GetMessageClass(method.output_type).FromString,
            )
            for method in service.methods
        }

    def __getattr__(self, name: str) -> Any:
        try:
            return self._calls[name]
        except KeyError:
            raise AttributeError(name) from None


def _unary(call: Callable[..., Any], receive: Receive) -> Callable[..., Any]:
    async def answer(context: Any) -> Any:
        async with receive(context) as request:
            return await call(request, context)

    return reporting_errors(answer)


def _streaming(
    call: Callable[..., AsyncGenerator[Any, None]], receive: Receive
) -> Callable[..., Any]:
    # grpc.aio can iterate a generator itself, but leaves a cancelled one to the garbage collector.
    async def answer(context: Any) -> None:
        async with receive(context) as request, aclosing(call(request, context)) as replies:
            async for reply in replies:
                # Every stream makes its reply of this step first, so that the writes follow
                # each other and gRPC sends them together. That saves a fifth of the CPU time.
                await asyncio.sleep(0)
                await context.write(reply)

    return reporting_errors(answer)


def reporting_errors(answer: Callable[[Any], Awaitable[Any]]) -> Callable[..., Any]:
    async def handle(requests: Any, context: Any) -> Any:
        try:
            return await answer(context)
        except (grpc.aio.InternalError, grpc.aio.UsageError):
            log.debug("a client left during a read or a write")
            raise asyncio.CancelledError from None
        except Exception as error:
            await _abort(context, error)

    return handle


async def _abort(context: Any, cause: Exception) -> None:
    error = cause
    if not isinstance(error, EnginebayError):
        log.error("a request hit a bug", exc_info=cause)
        error = EnginebayError(f"internal error: {type(cause).__name__}; see the server's log")
    log_refusal(error, error.grpc_status.lower())
    # gRPC keeps the error in a cycle, and its frames would keep the request until a collection.
    traceback.clear_frames(cause.__traceback__)
    details = str(error).encode(errors="replace")[:MAX_STATUS_BYTES].decode(errors="ignore")
    await context.abort(grpc.StatusCode[error.grpc_status], details)
