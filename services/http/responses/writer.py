"""A reply as a Response, or as the events of one."""

import asyncio
import itertools
import secrets
import time
from collections.abc import Awaitable, Callable, Iterator
from typing import TYPE_CHECKING, Any

from msgspec import Raw

from ....common.chat.messages import PastCall, decode_arguments
from ....common.errors import EnginebayError
from ....common.parsing import Content
from ....common.pipeline.logprobs import encode_logprobs, spoken_logprobs
from ....common.pipeline.request import Output
from ..shared.blocks import Block, Change, is_cut_short
from ..shared.errors import openai_error
from ..shared.wire import JsonObject
from .custom import InputReader, input_of
from .request import ResponsesBody, ResponsesRequest
from .tools import SEARCH

if TYPE_CHECKING:
    from ....common.pipeline.model import Model

ID_PREFIXES = {"text": "msg", "reasoning": "rs", "function": "fc", "custom": "ctc", SEARCH: "tsc"}
EMPTY_FIELDS = {"function": {"arguments": ""}, SEARCH: {"arguments": {}}, "custom": {"input": ""}}
TEXT_EVENTS = {
    "text": "response.output_text",
    "reasoning": "response.reasoning_text",
    "function": "response.function_call_arguments",
    "custom": "response.custom_tool_call_input",
}


class ResponseWriter:
    def __init__(
        self,
        body: ResponsesBody,
        read: ResponsesRequest,
        model: "Model",
        keep: Callable[[JsonObject], Awaitable[bool]],
    ) -> None:
        """`keep` stores the finished response, and says whether there was room."""
        # Whoever knows this id can read the conversation, so it is not the one in the log.
        self._id = secrets.token_hex(16)
        self._toolbox = read.toolbox
        self._tokenizer = model.tokenizer
        self._keep = keep
        self._head = _write_head(f"resp_{self._id}", body, read, body.model or model.config.name)
        self._numbers = itertools.count()
        self._is_created = False
        self._input = InputReader()
        """Of the latest call to a custom tool."""
        self._unplaced_logprobs: list[Raw] = []
        self._logprobs: dict[int, list[Raw]] = {}
        """Of each text block, by its index."""

    async def write_whole(self, blocks: list[Block], outputs: list[Output]) -> JsonObject:
        first_text = next((block for block in blocks if block.kind == "text"), None)
        if first_text and outputs[0].logprobs is not None:
            entries = (entry for output in outputs for entry in self._text_logprobs(output))
            self._logprobs[first_text.index] = await asyncio.to_thread(list, entries)
        return await self._finish(blocks, outputs[-1])

    def write_keep_alive(self) -> Iterator[JsonObject]:
        """Codex's timer sees no comments, and typed clients refuse an event of a new type."""
        if not self._is_created:
            self._is_created = True
            yield self._event("response.created", response=self._head)
        yield self._event("response.in_progress", response=self._head)

    def write_start(self, first: Output) -> Iterator[JsonObject]:
        return self.write_keep_alive()

    def write_changes(self, changes: list[Change], output: Output) -> Iterator[JsonObject]:
        logprobs = list(self._text_logprobs(output))
        for change in changes:
            block = change.block
            if change.what == "start":
                yield from self._start_item(block)
            elif change.what == "end":
                yield from self._end_item(block)
            elif block.kind == "text":
                self._logprobs.setdefault(block.index, []).extend(logprobs)
                yield self._text_event(block, "delta", delta=change.text, logprobs=logprobs)
                logprobs = []
            elif self._kind(block) == SEARCH:
                pass  # The protocol has no event for its arguments.
            elif self._kind(block) != "custom":
                yield self._text_event(block, "delta", delta=change.text)
            elif text := self._input.feed(change.text):
                yield self._text_event(block, "delta", delta=text)

    async def write_end(self, blocks: list[Block], last: Output) -> list[JsonObject]:
        response = await self._finish(blocks, last)
        return [self._event(f"response.{response['status']}", response=response)]

    def write_failure(self, error: EnginebayError) -> list[JsonObject]:
        """The official client raises on the first event, and other clients wait for the second."""
        details = openai_error(error)
        failure = {"code": details["error"]["code"] or "server_error", "message": str(error)}
        details["error"]["code"] = failure["code"]
        response = self._head | {"status": "failed", "error": failure, "store": False}
        return [
            self._event("error", **failure, param=None, **details),
            self._event("response.failed", response=response),
        ]

    async def _finish(self, blocks: list[Block], last: Output) -> JsonObject:
        response = self._head | {
            "output": [self._write_item(block) for block in blocks],
            "usage": await self._write_usage(blocks, last),
        }
        if is_cut_short(blocks, last):
            details = {"reason": "max_output_tokens"}
            response |= {"status": "incomplete", "incomplete_details": details}
        else:
            response |= {"status": "completed", "completed_at": int(time.time())}
        # Stored before the client hears of the end, since its next request may refer to it.
        response["store"] = response["store"] and await self._keep(response)
        return response

    async def _write_usage(self, blocks: list[Block], last: Output) -> JsonObject:
        num_thought = 0
        if thought := "".join(block.text for block in blocks if block.kind == "reasoning"):
            ids = await asyncio.to_thread(self._tokenizer.encode, thought, add_special_tokens=False)
            num_thought = min(len(ids), last.num_tokens)
        cache = {"cached_tokens": last.prompt.num_cached_tokens, "cache_write_tokens": 0}
        return {
            "input_tokens": last.prompt.num_tokens,
            "input_tokens_details": cache,
            "output_tokens": last.num_tokens,
            "output_tokens_details": {"reasoning_tokens": num_thought},
            "total_tokens": last.prompt.num_tokens + last.num_tokens,
        }

    def _text_logprobs(self, output: Output) -> list[Raw]:
        """The entries of the tokens that made this output's text, some of them held back before."""
        if output.logprobs is None:
            return []
        self._unplaced_logprobs += encode_logprobs(spoken_logprobs(output), self._tokenizer)
        if not output.parsed:
            return []
        logprobs, self._unplaced_logprobs = self._unplaced_logprobs, []
        return logprobs if any(isinstance(event, Content) for event in output.parsed) else []

    def _start_item(self, block: Block) -> Iterator[JsonObject]:
        self._input = InputReader()
        empty = EMPTY_FIELDS.get(self._kind(block), {"content": []})
        item = self._write_item(block) | empty | {"status": "in_progress"}
        yield self._event("response.output_item.added", output_index=block.index, item=item)
        if block.kind != "call":
            part = self._write_part(block) | {"text": ""}
            yield self._item_event("response.content_part.added", block, part=part)

    def _end_item(self, block: Block) -> Iterator[JsonObject]:
        if self._kind(block) == "custom":
            text = input_of(block.text)
            if rest := text[self._input.num_chars :]:
                yield self._text_event(block, "delta", delta=rest)
            yield self._text_event(block, "done", input=text)
        elif self._kind(block) == "function":
            name = self._toolbox.name_fields(block.name)["name"]
            yield self._text_event(block, "done", name=name, arguments=block.text)
        elif block.kind != "call":
            part = self._write_part(block)
            whole = {key: part[key] for key in ("text", "logprobs") if key in part}
            yield self._text_event(block, "done", **whole)
            yield self._item_event("response.content_part.done", block, part=part)
        item = self._write_item(block)
        yield self._event("response.output_item.done", output_index=block.index, item=item)

    def _write_item(self, block: Block) -> JsonObject:
        item = {"id": self._item_id(block), "status": "incomplete" if block.is_cut else "completed"}
        if block.kind == "call":
            return item | {"call_id": block.call_id} | self._write_call(block)
        content = [self._write_part(block)]
        if block.kind == "reasoning":
            return item | {"type": "reasoning", "summary": [], "content": content}
        return item | {"type": "message", "role": "assistant", "content": content}

    def _write_call(self, block: Block) -> JsonObject:
        if self._kind(block) == SEARCH:
            arguments = decode_arguments(PastCall("", "", block.text))
            return {"type": "tool_search_call", "execution": "client", "arguments": arguments}
        names = self._toolbox.name_fields(block.name)
        if self._kind(block) == "custom":
            return names | {"type": "custom_tool_call", "input": input_of(block.text)}
        return names | {"type": "function_call", "arguments": block.text}

    def _write_part(self, block: Block) -> JsonObject:
        if block.kind == "reasoning":
            return {"type": "reasoning_text", "text": block.text}
        logprobs = self._logprobs.get(block.index, [])
        return {"type": "output_text", "text": block.text, "annotations": [], "logprobs": logprobs}

    def _kind(self, block: Block) -> str:
        """Of a call, the type of its tool."""
        return self._toolbox.type_of(block.name) if block.kind == "call" else block.kind

    def _item_id(self, block: Block) -> str:
        return f"{ID_PREFIXES[self._kind(block)]}_{self._id}{block.index:04x}"

    def _text_event(self, block: Block, stage: str, **fields: Any) -> JsonObject:
        return self._item_event(f"{TEXT_EVENTS[self._kind(block)]}.{stage}", block, **fields)

    def _item_event(self, kind: str, block: Block, **fields: Any) -> JsonObject:
        if block.kind != "call":
            fields["content_index"] = 0
        return self._event(kind, item_id=self._item_id(block), output_index=block.index, **fields)

    def _event(self, kind: str, **fields: Any) -> JsonObject:
        return {"type": kind, "sequence_number": next(self._numbers), **fields}


def _write_head(
    id: str, body: ResponsesBody, read: ResponsesRequest, model_name: str
) -> JsonObject:
    """The response before it has any output. Most of it repeats the request."""
    sampling = read.request.sampling
    return {
        "id": id,
        "object": "response",
        "created_at": int(time.time()),
        "model": model_name,
        "status": "in_progress",
        "output": [],
        "usage": None,
        "error": None,
        "incomplete_details": None,
        "background": False,
        "instructions": body.instructions,
        "previous_response_id": body.previous_response_id,
        "store": body.store,
        "metadata": body.metadata,
        "max_output_tokens": sampling.max_tokens,
        "temperature": sampling.temperature,
        "top_p": sampling.top_p,
        "top_logprobs": body.top_logprobs,
        "tools": body.tools,
        "tool_choice": body.tool_choice,
        "parallel_tool_calls": body.parallel_tool_calls,
        "text": {"format": body.text.format or {"type": "text"}},
        "reasoning": {"effort": body.reasoning.effort, "summary": None},
        "max_tool_calls": body.max_tool_calls,
        "truncation": body.truncation,
    }
