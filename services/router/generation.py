"""Serves one `Generate` call: a chunk for each output, and a `complete` for each sequence."""

import asyncio
from collections import defaultdict
from collections.abc import AsyncGenerator, Iterable, Iterator
from contextlib import aclosing
from typing import TYPE_CHECKING

from smg_grpc_proto.generated import trtllm_service_pb2 as pb

from ...common.engine import TokenLogprob
from ...common.errors import EnginebayError
from ...common.pipeline.reply_meter import ReplyMeter
from ...common.pipeline.request import Output
from .request import read_request

if TYPE_CHECKING:
    from ...common.pipeline.model import Model


class Aborted(EnginebayError):
    grpc_status = "CANCELLED"


class Generation:
    """Generates in a task of its own, so that Abort frees the engine even if a write is stuck."""

    def __init__(self, message: pb.GenerateRequest, model: "Model") -> None:
        self._message = message
        self._sequences = defaultdict[int, Transcript](Transcript)
        self._unsent: dict[int, Output] = {}
        """The latest output of each sequence that has news."""
        self._changed = asyncio.Event()
        self._task = asyncio.create_task(self._run(model))
        self._task.add_done_callback(lambda _: self._changed.set())

    def abort(self) -> None:
        if not self._task.cancelling():  # A second cancellation would cut the clean-up short.
            self._task.cancel()

    async def responses(self) -> AsyncGenerator[pb.GenerateResponse, None]:
        while not self._task.cancelled():
            if self._unsent:
                for response in list(self._take(self._unsent.pop(next(iter(self._unsent))))):
                    yield response
            elif self._task.done():
                self._task.result()
                return
            else:
                self._changed.clear()
                await self._changed.wait()
        raise Aborted("the request was aborted")

    async def _run(self, model: "Model") -> None:
        message = self._message
        request = await asyncio.to_thread(read_request, message, model)
        meter = ReplyMeter(model.config.limits)
        async with aclosing(model.generate(request)) as outputs:
            async for output in outputs:
                if output.logprobs:  # The protocol's last message repeats them all.
                    meter.add(output)
                self._sequences[output.index].add(output, message.include_stop_token_in_output)
                if message.streaming or output.finish_reason:
                    self._unsent[output.index] = output
                    self._changed.set()

    def _take(self, latest: Output) -> Iterator[pb.GenerateResponse]:
        id, sequence = self._message.request_id, self._sequences[latest.index]
        if self._message.streaming and (chunk := sequence.take_chunk(latest)):
            yield pb.GenerateResponse(request_id=id, chunk=chunk)
        if latest.finish_reason:
            yield pb.GenerateResponse(request_id=id, complete=sequence.complete(latest))


class Transcript:
    """All that one sequence has generated."""

    def __init__(self) -> None:
        self._token_ids: list[int] = []
        self._logprobs: list[TokenLogprob] = []
        self._num_sent = 0

    def add(self, output: Output, include_stop_token: bool) -> None:
        # The tokens of a stop string stay: it may begin inside one, and the router cuts the text.
        end = -1 if isinstance(output.matched_stop, int) and not include_stop_token else None
        self._token_ids += output.token_ids[:end]
        self._logprobs += (output.logprobs or ())[:end]

    def take_chunk(self, latest: Output) -> pb.GenerateStreamChunk | None:
        start, self._num_sent = self._num_sent, len(self._token_ids)
        if start == self._num_sent:
            return None
        return pb.GenerateStreamChunk(
            sequence_index=latest.index,
            token_ids=self._token_ids[start:],
            logprobs=_write_logprobs(self._logprobs[start:]),
            prompt_tokens=latest.prompt.num_tokens,
            cached_tokens=latest.prompt.num_cached_tokens,
            completion_tokens=latest.num_tokens,
        )

    def complete(self, last: Output) -> pb.GenerateComplete:
        stop = last.matched_stop
        return pb.GenerateComplete(
            sequence_index=last.index,
            output_token_ids=self._token_ids,
            # Never the protocol's "stop_word", which smg would pass on to OpenAI clients.
            finish_reason=last.finish_reason,
            matched_stop_str=stop if isinstance(stop, str) else None,
            matched_token_id=stop if isinstance(stop, int) else None,
            logprobs=_write_logprobs(self._logprobs),
            prompt_logprobs=_write_logprobs(last.prompt.logprobs or ()),
            prompt_tokens=last.prompt.num_tokens,
            cached_tokens=last.prompt.num_cached_tokens,
            completion_tokens=last.num_tokens,
        )


def _write_logprobs(entries: Iterable[TokenLogprob]) -> list[pb.TokenLogprob]:
    return [
        pb.TokenLogprob(
            token_id=entry.token_id,
            logprob=entry.logprob,
            top_logprobs=[pb.TopLogprob(token_id=id, logprob=value) for id, value in entry.top],
        )
        for entry in entries
    ]
