"""What chat and text completions share: their common fields, and a reply made of choices."""

import asyncio
import functools
import time
from collections.abc import AsyncGenerator, Callable, Sequence
from contextlib import aclosing
from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated, Any, Protocol

import msgspec
from msgspec import Meta, Struct
from starlette.responses import Response

from ....common.constraints import Constraint
from ....common.errors import InvalidRequest
from ....common.pipeline.reply_meter import ReplyMeter
from ....common.pipeline.request import Output, Request
from ....common.pipeline.streams import interleave
from .body import Int64
from .errors import openai_error
from .generation import GenerationBody, any_object, new_request, schema_constraint
from .pairing import write_pairing
from .wire import EventStream, Json, JsonObject, data_event

if TYPE_CHECKING:
    from ....common.pipeline.model import Model


class StreamOptions(Struct):
    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None


class ChoicesBody(GenerationBody, kw_only=True):
    stream_options: StreamOptions = msgspec.field(default_factory=StreamOptions)
    n: Annotated[int, Meta(ge=1)] = 1
    max_tokens: Int64 | None = None
    stop: str | list[str] = []
    include_stop_str_in_output: bool = False
    response_format: dict[str, Any] | None = None
    prompt_logprobs: Int64 | None = None

    def to_request(self, model: "Model", **fields: Any) -> Request:
        return new_request(
            self,
            model,
            output_format=_read_response_format(self.response_format),
            n=self.n,
            stop=[self.stop] if isinstance(self.stop, str) else self.stop,
            include_stop=self.include_stop_str_in_output,
            **fields,
        )


class Choice(Protocol):
    """Writes one sequence, either a chunk for each output or whole."""

    def chunk(self, output: Output) -> JsonObject | None: ...
    def empty_chunk(self) -> JsonObject: ...
    def whole(self, outputs: list[Output]) -> JsonObject: ...


@dataclass(frozen=True, slots=True)
class ReplyKind:
    id_prefix: str
    whole_object: str
    chunk_object: str


class ChoicesReply:
    """Runs a body's requests. Choices are numbered through them: the second's begin at `n`."""

    def __init__(
        self,
        model: "Model",
        body: ChoicesBody,
        requests: Sequence[Request],
        kind: ReplyKind,
        new_choice: Callable[[int], Choice],
    ) -> None:
        self._model = model
        self._body = body
        self._requests = requests
        self._choice_at = functools.cache(new_choice)
        self._width = max(1, model.admission.max_width // body.n)
        self._latest: dict[int, Output] = {}
        self._head = {
            "id": f"{kind.id_prefix}-{requests[0].id}",
            "object": kind.chunk_object if body.stream else kind.whole_object,
            "created": int(time.time()),
            "model": body.model or model.config.name,
        }

    async def respond(self) -> Response:
        if self._body.stream:
            first_requests = self._requests[: self._width]
            return EventStream(
                self._chunks(),
                is_accepted=lambda: all(request.accepted.is_set() for request in first_requests),
                write_keep_alive=self._write_keep_alive,
                write_failure=lambda error: data_event(openai_error(error)),
            )
        sequences: dict[int, list[Output]] = {}
        meter = ReplyMeter(self._model.config.limits)
        async with aclosing(self.outputs()) as outputs:
            async for output in outputs:
                meter.add(output)
                self._latest[output.index] = output
                sequences.setdefault(output.index, []).append(output)
        return await asyncio.to_thread(lambda: Json(self.write_whole(sequences)))

    def outputs(self) -> AsyncGenerator[Output, None]:
        requests = self._requests
        return self._outputs_of_all() if requests[1:] else self._model.generate(requests[0])

    def write_whole(self, sequences: dict[int, list[Output]]) -> JsonObject:
        choices = [self._choice_at(index).whole(sequences[index]) for index in sorted(sequences)]
        pairing = write_pairing([outputs[-1] for outputs in sequences.values()])
        return self._head | {"choices": choices, "usage": self._usage()} | pairing

    async def _chunks(self) -> AsyncGenerator[bytes, None]:
        async with aclosing(self.outputs()) as outputs:
            async for output in outputs:
                self._latest[output.index] = output
                if choice := self._choice_at(output.index).chunk(output):
                    yield self._write_chunk(choice)
        if self._body.stream_options.include_usage:
            yield data_event(self._head | {"choices": [], "usage": self._usage()})
        yield b"data: [DONE]\n\n"

    def _write_keep_alive(self) -> bytes:
        """An empty chunk. The official clients drop a comment before a caller's timer sees it."""
        finished = {index for index, output in self._latest.items() if output.finish_reason}
        for index in range(len(self._requests) * self._body.n):
            if index not in finished:
                return self._write_chunk(self._choice_at(index).empty_chunk())
        return b""

    def _write_chunk(self, choice: JsonObject) -> bytes:
        chunk, options = self._head | {"choices": [choice]}, self._body.stream_options
        if options.include_usage:
            chunk["usage"] = self._usage() if options.continuous_usage_stats else None
        return data_event(chunk)

    async def _outputs_of_all(self) -> AsyncGenerator[Output, None]:
        """Nothing leaves before each of the first prompts has an output, so a bad one is a 400."""
        streams = [self._outputs_of(position) for position in range(len(self._requests))]
        unheard = set(range(len(streams))[: self._width])
        held = []
        async with aclosing(interleave(streams, self._width)) as outputs:
            async for output in outputs:
                unheard.discard(output.index // self._body.n)
                held.append(output)
                if not unheard:
                    for ready in held:
                        yield ready
                    held.clear()

    async def _outputs_of(self, position: int) -> AsyncGenerator[Output, None]:
        async with aclosing(self._model.generate(self._requests[position])) as outputs:
            async for output in outputs:
                output.index += position * self._body.n
                yield output

    def _usage(self) -> dict[str, Any]:
        # A prompt counts once, and as cached only as far as all of its sequences found it so.
        prompts = {}
        for output in sorted(self._latest.values(), key=lambda o: -o.prompt.num_cached_tokens):
            prompts[output.index // self._body.n] = output.prompt
        num_prompt_tokens = sum(prompt.num_tokens for prompt in prompts.values())
        num_cached_tokens = sum(prompt.num_cached_tokens for prompt in prompts.values())
        num_tokens = sum(output.num_tokens for output in self._latest.values())
        return {
            "prompt_tokens": num_prompt_tokens,
            "completion_tokens": num_tokens,
            "total_tokens": num_prompt_tokens + num_tokens,
            "prompt_tokens_details": {"cached_tokens": num_cached_tokens},
        }


def _read_response_format(value: dict[str, Any] | None) -> Constraint | None:
    match value:
        case None | {"type": "text"}:
            return None
        case {"type": "json_object"}:
            schema = value.get("schema")  # llama.cpp's clients add one.
            return schema_constraint(schema) if schema else any_object()
        case {"type": "json_schema", "json_schema": {"schema": dict() | bool() as schema}}:
            return schema_constraint(schema)
        case {"type": "structural_tag"}:
            return Constraint("structural_tag", msgspec.json.encode(value).decode())
    raise InvalidRequest(
        "response_format must have the type text, json_object, structural_tag, or json_schema "
        'together with "json_schema": {"schema": ...}'
    )
