"""A sequence's outputs as consecutive blocks of reasoning, text and tool calls.

The Responses and Messages APIs both have this shape: a list of blocks, streamed as the start, the
pieces and the end of each. They differ only in spelling, which a `BlockWriter` supplies.
"""

import asyncio
from collections.abc import AsyncGenerator, Iterable, Iterator
from contextlib import aclosing
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Literal, Protocol

from starlette.responses import Response

from ....common.errors import EnginebayError
from ....common.parsing import (
    CallArguments,
    CallEnd,
    CallFailed,
    CallStart,
    Content,
    Event,
    Reasoning,
    ToolCall,
    WholeCalls,
)
from ....common.pipeline.reply_meter import ReplyMeter
from ....common.pipeline.request import Output, Request
from .pairing import write_pairing
from .wire import EventStream, Json, JsonObject, named_event

if TYPE_CHECKING:
    from ....common.pipeline.model import Model

BlockKind = Literal["reasoning", "text", "call"]


@dataclass(slots=True)
class Block:
    index: int
    kind: BlockKind
    call_id: str = ""
    name: str = ""
    pieces: list[str] = field(default_factory=list)
    is_cut: bool = False
    """The output ended inside this block, or it is a call that turned out invalid."""

    @property
    def text(self) -> str:
        """Of a call, its arguments as JSON."""
        return "".join(self.pieces)


@dataclass(frozen=True, slots=True)
class Change:
    what: Literal["start", "piece", "end"]
    block: Block
    text: str = ""


class BlockWriter(Protocol):
    """One protocol's spelling of one reply."""

    def write_keep_alive(self) -> Iterable[JsonObject]: ...
    def write_start(self, first: Output) -> Iterable[JsonObject]: ...
    def write_changes(self, changes: list[Change], output: Output) -> Iterable[JsonObject]: ...
    async def write_end(self, blocks: list[Block], last: Output) -> Iterable[JsonObject]: ...
    def write_failure(self, error: EnginebayError) -> Iterable[JsonObject]: ...
    async def write_whole(self, blocks: list[Block], outputs: list[Output]) -> JsonObject: ...


async def respond(
    model: "Model",
    request: Request,
    outputs: AsyncGenerator[Output, None],
    writer: BlockWriter,
    *,
    stream: bool,
) -> Response:
    outputs = _metered(outputs, ReplyMeter(model.config.limits))
    if stream:
        return EventStream(
            _stream(outputs, writer),
            is_accepted=request.accepted.is_set,
            write_keep_alive=lambda: _join(writer.write_keep_alive()),
            write_failure=lambda error: _join(writer.write_failure(error)),
        )
    async with aclosing(outputs):
        collected = [output async for output in outputs]
    blocks = await asyncio.to_thread(_whole_blocks, collected)
    reply = await writer.write_whole(blocks, collected) | write_pairing(collected[-1:])
    return await asyncio.to_thread(Json, reply)


async def _metered(
    outputs: AsyncGenerator[Output, None], meter: ReplyMeter
) -> AsyncGenerator[Output, None]:
    """Blocks are kept whole even in a stream, whose last events may repeat them."""
    async with aclosing(outputs):
        async for output in outputs:
            meter.add(output)
            yield output


async def _stream(
    outputs: AsyncGenerator[Output, None], writer: BlockWriter
) -> AsyncGenerator[bytes, None]:
    splitter, last = BlockSplitter(), None
    async with aclosing(outputs):
        async for output in outputs:
            if last is None:
                yield _join(writer.write_start(output))
            last = output
            changes = [change for event in output.parsed for change in splitter.push(event)]
            if output.finish_reason:
                changes += splitter.end_block(is_cut=output.finish_reason == "length")
            if data := _join(writer.write_changes(changes, output)):
                yield data
    if last is not None:
        yield _join(await writer.write_end(splitter.blocks, last))


def _whole_blocks(outputs: list[Output]) -> list[Block]:
    """With nothing sent yet, a call that turned out invalid can still become text."""
    splitter = BlockSplitter()
    for event in WholeCalls().push(event for output in outputs for event in output.parsed):
        list(splitter.push(event))
    splitter.end_block(is_cut=outputs[-1].finish_reason == "length")
    return splitter.blocks


def _join(events: Iterable[JsonObject]) -> bytes:
    return b"".join(map(named_event, events))


class BlockSplitter:
    """Groups the parser's events into blocks. At most one block is open at a time."""

    def __init__(self) -> None:
        self.blocks: list[Block] = []
        self._open: Block | None = None

    def push(self, event: Event | ToolCall) -> Iterator[Change]:
        match event:
            case Content(text):
                yield from self._extend("text", text)
            case Reasoning(text):
                yield from self._extend("reasoning", text)
            case CallStart(_, call_id, name):
                yield from self._start("call", call_id, name)
            case CallArguments(_, text):
                yield from self._extend("call", text)
            case CallEnd() | CallFailed():
                yield from self.end_block(is_cut=isinstance(event, CallFailed))
            case ToolCall(_, call_id, name, arguments):
                yield from self._start("call", call_id, name)
                yield from self._extend("call", arguments)
                yield from self.end_block()

    def end_block(self, is_cut: bool = False) -> list[Change]:
        block, self._open = self._open, None
        if block is None:
            return []
        block.is_cut = is_cut
        return [Change("end", block)]

    def _start(self, kind: BlockKind, call_id: str = "", name: str = "") -> list[Change]:
        ending = self.end_block()
        self._open = Block(len(self.blocks), kind, call_id, name)
        self.blocks.append(self._open)
        return [*ending, Change("start", self._open)]

    def _extend(self, kind: BlockKind, text: str) -> Iterator[Change]:
        if not text:
            return
        if self._open is None or self._open.kind != kind:
            yield from self._start(kind)
        self.blocks[-1].pieces.append(text)
        yield Change("piece", self.blocks[-1], text)


def is_cut_short(blocks: list[Block], last: Output) -> bool:
    """A streamed call that proved invalid cannot be taken back, so clients are told of a cut."""
    return last.finish_reason == "length" or any(block.is_cut for block in blocks)
