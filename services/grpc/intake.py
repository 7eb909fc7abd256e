"""Reads and parses each request message within the memory budget, before its method runs."""

import asyncio
import weakref
from collections.abc import AsyncGenerator, Callable
from contextlib import asynccontextmanager
from typing import Any

from google.protobuf.descriptor import Descriptor
from google.protobuf.message import DecodeError, Message

from ...common.budget import CONTAINER_WEIGHT, LIGHT_BODY_BYTES, count_values
from ...common.errors import InvalidRequest
from ..hosting.host import ModelHost

# gRPC tells a message's size only once it has all of it, so few messages are read at a time. Flow
# control holds the others at their senders. A slow sender loses its place, but not its call.
MAX_READS = 2
PLACE_SECONDS = 1.0
FIXED_SIZES = {1: 8, 5: 4}  # By wire type.
LENGTH_DELIMITED = 2
SCANNED_FROM_BYTES = 1024


class Intake:
    def __init__(self, host: ModelHost) -> None:
        self._host = host
        self._places = asyncio.Semaphore(MAX_READS)
        self._peers = weakref.WeakValueDictionary[str, asyncio.Semaphore]()

    @asynccontextmanager
    async def receive(self, context: Any, kind: type[Message]) -> AsyncGenerator[Message]:
        """The call's message. Its share of the budget is held until the block ends."""
        if not kind.DESCRIPTOR.fields:  # Such as Health, which must never wait in line.
            yield _parse(await context.read(), kind)
            return
        await self._host.wait_for_reload()
        data, budget = await self._read(context), self._host.budget
        run = asyncio.to_thread if len(data) > LIGHT_BODY_BYTES else _run_here
        async with budget.admit_body(len(data), is_read=True):
            num_values = await run(_count, data, kind, budget.limits.max_body_values)
            async with budget.admit_values(num_values):
                message = await run(_parse, data, kind)
                del data
                yield message

    async def _read(self, context: Any) -> bytes:
        # Each connection queues for itself first, so that connections take turns.
        own_places = self._peers.setdefault(context.peer(), asyncio.Semaphore(MAX_READS))
        async with own_places, self._places:
            reading = asyncio.ensure_future(context.read())
            try:
                await asyncio.wait([reading], timeout=PLACE_SECONDS)
            except asyncio.CancelledError:
                reading.cancel()
                raise
        if not isinstance(data := await reading, bytes):
            raise InvalidRequest("the call ended with no request message; send one")
        return data


async def _run_here(function: Callable[..., Any], *args: Any) -> Any:
    return function(*args)


def _parse(data: Any, kind: type[Message]) -> Message:
    try:
        return kind.FromString(data or b"")
    except DecodeError as error:
        raise InvalidRequest(
            f"the request is not a valid {kind.DESCRIPTOR.name}; check that its strings are UTF-8 "
            f"and that the client was built from this server's .proto file ({error})"
        ) from None


def _count(data: bytes, kind: type[Message], limit: int) -> int:
    """Two bytes on the wire can become a hundred, so fields are counted before they are parsed.

    protobuf's parser has no such limit. A lower limit on the message's size would refuse real
    images long before it stopped a million empty messages.
    """
    if len(data) <= LIGHT_BODY_BYTES:
        return count_values(data)
    try:
        return count_values(data) + _weigh_fields(memoryview(data), kind.DESCRIPTOR, limit)
    except IndexError:  # The message is cut short, which parsing it will report.
        return 0


def _weigh_fields(data: memoryview, descriptor: Any, limit: int) -> int:
    """Stops once past `limit`. A string or a nested message weighs as much as a JSON object."""
    nested: dict[int, Descriptor] = {f.number: f.message_type for f in descriptor.fields}
    weight = position = 0
    while position < len(data) and weight <= limit:
        tag, position = _varint(data, position)
        if tag & 7 in FIXED_SIZES:
            position += FIXED_SIZES[tag & 7]
        elif tag & 7 == LENGTH_DELIMITED:
            size, start = _varint(data, position)
            position = start + size
            weight += CONTAINER_WEIGHT - 1
            if size >= SCANNED_FROM_BYTES and (inner := nested.get(tag >> 3)):
                weight += _weigh_fields(data[start:position], inner, limit - weight)
        elif tag & 7 == 0:
            position = _varint(data, position)[1]
        weight += 1
    return weight


def _varint(data: memoryview, position: int) -> tuple[int, int]:
    value = 0
    for shift in range(0, 70, 7):
        value |= (data[position] & 0x7F) << shift
        position += 1
        if data[position - 1] < 0x80:
            break
    return value, position
