"""A reply as a Message, or as the events of one."""

from collections.abc import Iterator

import msgspec

from ....common.errors import EnginebayError
from ....common.pipeline.request import Output, Request
from ..shared.blocks import Block, Change, is_cut_short
from ..shared.errors import anthropic_error
from ..shared.wire import JsonObject

# Nothing checks a signature here, but some clients drop a thinking block that has none.
SIGNATURE = "unsigned"
DELTAS = {
    "text": ("text_delta", "text"),
    "reasoning": ("thinking_delta", "thinking"),
    "call": ("input_json_delta", "partial_json"),
}


class MessageWriter:
    def __init__(self, request: Request, model_name: str, context_length: int) -> None:
        self._max_tokens = request.sampling.max_tokens
        self._context_length = context_length
        self._head = {
            "id": f"msg_{request.id}",
            "type": "message",
            "role": "assistant",
            "model": model_name,
        }

    async def write_whole(self, blocks: list[Block], outputs: list[Output]) -> JsonObject:
        content = [_write_block(block, block.text) for block in blocks]
        last = outputs[-1]
        return self._head | {"content": content, "usage": _usage(last)} | self._stop(blocks, last)

    def write_keep_alive(self) -> list[JsonObject]:
        return [{"type": "ping"}]

    def write_start(self, first: Output) -> list[JsonObject]:
        unfinished = {"content": [], "stop_reason": None, "stop_sequence": None}
        usage = _usage(first) | {"output_tokens": 0}
        return [{"type": "message_start", "message": self._head | unfinished | {"usage": usage}}]

    def write_changes(self, changes: list[Change], output: Output) -> Iterator[JsonObject]:
        for change in changes:
            block = change.block
            if change.what == "start":
                empty = _write_block(block, "")
                yield {"type": "content_block_start", "index": block.index, "content_block": empty}
            elif change.what == "piece":
                yield _delta(block, *DELTAS[block.kind], change.text)
            else:
                if block.kind == "reasoning":
                    yield _delta(block, "signature_delta", "signature", SIGNATURE)
                yield {"type": "content_block_stop", "index": block.index}

    async def write_end(self, blocks: list[Block], last: Output) -> list[JsonObject]:
        return [
            {"type": "message_delta", "delta": self._stop(blocks, last), "usage": _usage(last)},
            {"type": "message_stop"},
        ]

    def write_failure(self, error: EnginebayError) -> list[JsonObject]:
        return [anthropic_error(error)]

    def _stop(self, blocks: list[Block], last: Output) -> JsonObject:
        reason, sequence = "end_turn", None
        if is_cut_short(blocks, last):
            is_full = last.prompt.num_tokens + last.num_tokens >= self._context_length
            is_early = is_full and last.num_tokens != self._max_tokens
            reason = "model_context_window_exceeded" if is_early else "max_tokens"
        elif any(block.kind == "call" for block in blocks):
            reason = "tool_use"
        elif isinstance(last.matched_stop, str):
            reason, sequence = "stop_sequence", last.matched_stop
        return {"stop_reason": reason, "stop_sequence": sequence}


def _write_block(block: Block, text: str) -> JsonObject:
    """The block with `text` as its content, which is empty where a stream starts it."""
    if block.kind == "text":
        return {"type": "text", "text": text}
    if block.kind == "reasoning":
        return {"type": "thinking", "thinking": text, "signature": SIGNATURE if text else ""}
    arguments = msgspec.Raw(text or "{}")  # The parser has checked that it is a JSON object.
    return {"type": "tool_use", "id": block.call_id, "name": block.name, "input": arguments}


def _delta(block: Block, kind: str, key: str, text: str) -> JsonObject:
    return {"type": "content_block_delta", "index": block.index, "delta": {"type": kind, key: text}}


def _usage(output: Output) -> JsonObject:
    """Unlike OpenAI's, this protocol's count of input tokens leaves out the cached ones."""
    prompt = output.prompt
    return {
        "input_tokens": prompt.num_tokens - prompt.num_cached_tokens,
        "cache_read_input_tokens": prompt.num_cached_tokens,
        "cache_creation_input_tokens": 0,
        "output_tokens": output.num_tokens,
    }
