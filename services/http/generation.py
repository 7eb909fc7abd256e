"""Runs a body's requests, and answers with one completion or with a stream of chunks."""

import functools
import time
from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing
from typing import TYPE_CHECKING, Any

from starlette.responses import Response

from ...common.pipeline.request import Output, Request
from ...common.pipeline.streams import interleave
from .bodies import GenerationBody
from .chat import ChatChoice
from .responses import EventStream, Json
from .text import TextChoice

if TYPE_CHECKING:
    from ...common.pipeline.model import Model


class Generation:
    """Choices are numbered through the requests: the second's begin at `n`."""

    def __init__(
        self,
        model: "Model",
        body: GenerationBody,
        requests: Sequence[Request],
        kind: type[ChatChoice] | type[TextChoice],
    ) -> None:
        self._model = model
        self._body = body
        self._requests = requests
        self._kind = kind
        self._latest: dict[int, Output] = {}
        self._head = {
            "id": f"{kind.id_prefix}-{requests[0].id}",
            "object": kind.chunk_object if body.stream else kind.whole_object,
            "created": int(time.time()),
            "model": body.model or model.config.name,
        }

    async def respond(self) -> Response:
        return EventStream(self._chunks()) if self._body.stream else Json(await self._whole())

    async def _whole(self) -> dict[str, Any]:
        sequences: dict[int, list[Output]] = {}
        async with aclosing(self._outputs()) as outputs:
            async for output in outputs:
                self._latest[output.index] = output
                sequences.setdefault(output.index, []).append(output)
        choices = [
            self._kind(index, self._model.tokenizer).whole(sequences[index])
            for index in sorted(sequences)
        ]
        return self._head | {"choices": choices, "usage": self._usage()}

    async def _chunks(self) -> AsyncGenerator[dict[str, Any], None]:
        options = self._body.stream_options
        choice_at = functools.cache(lambda index: self._kind(index, self._model.tokenizer))
        async with aclosing(self._outputs()) as outputs:
            async for output in outputs:
                self._latest[output.index] = output
                if choice := choice_at(output.index).chunk(output):
                    chunk = self._head | {"choices": [choice]}
                    if options.include_usage:
                        chunk["usage"] = self._usage() if options.continuous_usage_stats else None
                    yield chunk
        if options.include_usage:
            yield self._head | {"choices": [], "usage": self._usage()}

    def _outputs(self) -> AsyncGenerator[Output, None]:
        requests = self._requests
        return self._outputs_of_all() if requests[1:] else self._model.generate(requests[0])

    async def _outputs_of_all(self) -> AsyncGenerator[Output, None]:
        """Nothing leaves before each prompt has an output, so that a bad one is still a 400."""
        unheard = set(range(len(self._requests)))
        held = []
        async with aclosing(interleave([self._outputs_of(i) for i in sorted(unheard)])) as outputs:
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
