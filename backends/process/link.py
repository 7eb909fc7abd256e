"""The messages between the front process and the engine's, and the socket that carries them."""

import asyncio
from collections.abc import Callable
from types import GenericAlias
from typing import Any, cast

from msgspec import Struct, msgpack

from ...common import errors
from ...common.config.schema import ModelConfig
from ...common.engine import EngineInfo, GenerateRequest, PoolRequest, Step
from ...common.engine.reports import CacheEvent, Usage
from ...common.engine.tensor import Tensor
from ...common.engine.vision import EncodeRequest, ImageEmbedding, RemoteWrite

HEADER_SIZE = 8
ARRAY_32 = b"\xdd"  # How MessagePack begins an array; its length follows in four bytes.

Query = PoolRequest | EncodeRequest | RemoteWrite
"""A request with one answer, where a `GenerateRequest` has a stream of steps."""
Answer = Tensor | list[ImageEmbedding] | None


class LinkMessage(Struct, frozen=True, array_like=True, tag=True, gc=False):
    pass


class Load(LinkMessage, frozen=True):
    config: ModelConfig


class Start(LinkMessage, frozen=True):
    id: int
    request: GenerateRequest | Query


class OpenGroup(LinkMessage, frozen=True):
    """What the sequences of a group have in common. It crosses once, however many they are."""

    request: GenerateRequest


class StartSibling(LinkMessage, frozen=True):
    id: int
    group: int
    seed: int | None


class CloseGroup(LinkMessage, frozen=True):
    group: int


class Abort(LinkMessage, frozen=True):
    id: int


class Loaded(LinkMessage, frozen=True):
    info: EngineInfo


class Stepped(LinkMessage, frozen=True):
    id: int
    step: Step


class Answered(LinkMessage, frozen=True):
    id: int
    answer: Answer


class Failed(LinkMessage, frozen=True):
    id: int
    error_class: str
    message: str

    def to_error(self) -> errors.EnginebayError:
        return vars(errors).get(self.error_class, errors.EngineError)(self.message)


class Reported(LinkMessage, frozen=True):
    usage: Usage | None
    cache_events: list[CacheEvent]


class Died(LinkMessage, frozen=True):
    """The engine failed to load, or can serve no more."""

    cause: str
    is_not_served: bool = False
    """Whether `cause` is a reason to give the model to another backend."""


ToEngine = Load | Start | OpenGroup | StartSibling | CloseGroup | Abort
ToFront = Loaded | Stepped | Answered | Failed | Reported | Died


class Link(asyncio.Protocol):
    """Length-prefixed MessagePack. What one turn of the loop sends leaves as one array."""

    def __init__(
        self, incoming: Any, on_batch: Callable[[list[Any]], None], on_close: Callable[[], None]
    ) -> None:
        self._loop = asyncio.get_running_loop()
        self._decode = msgpack.Decoder(GenericAlias(list, incoming)).decode
        self._encode = msgpack.Encoder().encode
        self._on_batch = on_batch
        self._on_close = on_close
        self._inbox = bytearray()
        self._outbox: list[bytes] = []

    def send(self, message: LinkMessage) -> None:
        encoded = self._encode(message)  # Now, so that a bad one fails only its sender.
        if not self._outbox:
            self._loop.call_soon(self.flush)
        self._outbox.append(encoded)

    def flush(self) -> None:
        messages, self._outbox = self._outbox, []
        if messages and not self._transport.is_closing():
            # The array is framed by hand, since encoding it would copy every image once more.
            body = [ARRAY_32 + len(messages).to_bytes(4), *messages]
            self._transport.writelines([sum(map(len, body)).to_bytes(HEADER_SIZE), *body])

    def close(self) -> None:
        self.flush()
        self._transport.close()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)

    def connection_lost(self, exc: Exception | None) -> None:
        self._on_close()

    def data_received(self, data: bytes) -> None:
        self._inbox += data
        offset = 0
        with memoryview(self._inbox) as view:
            while (start := offset + HEADER_SIZE) <= len(view):
                end = start + int.from_bytes(view[offset:start])
                if end > len(view):
                    break
                self._on_batch(self._decode(view[start:end]))
                offset = end
        del self._inbox[:offset]
