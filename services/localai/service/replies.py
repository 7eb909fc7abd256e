"""Outputs to `Reply` messages, in the one shape that all of LocalAI's routes read correctly.

LocalAI joins every `message` and every delta, reads one or the other depending on the route,
searches `message` for tool calls of its own accord, and reruns a request that looks empty.
"""

import time
from collections.abc import Sequence
from typing import TYPE_CHECKING

import msgspec

from ....common.chat.messages import Chat
from ....common.engine import TokenLogprob
from ....common.errors import InvalidRequest
from ....common.parsing import ToolCall, WholeCalls
from ....common.pipeline.logprobs import encode_logprobs, spoken_logprobs
from ....common.pipeline.reply_meter import ReplyMeter
from ....common.pipeline.request import Output, Request
from ..backend_pb2 import ChatDelta, PredictOptions, Reply, ToolCallDelta
from ..config.advice import TEMPLATE_LINE
from .prompts import Prompts

if TYPE_CHECKING:
    from ....common.pipeline.model import Model


class ReplyWriter:
    def __init__(
        self, options: PredictOptions, request: Request, model: "Model", prompts: Prompts
    ) -> None:
        self._may_be_chat = prompts.may_be_joined_chat(options) and isinstance(request.prompt, str)
        self._request = request
        self._tokenizer = model.tokenizer
        self._parses_calls = bool(request.active_tools) and model.codec.parses_calls
        # LocalAI takes any JSON with a "name" in `message` for a call. Its routes that send no
        # Prompt all read deltas, so there `message` can stay empty.
        self._deltas_only = self._parses_calls and not options.Prompt
        self._calls = WholeCalls()
        self._logprobs: list[TokenLogprob] = []
        self._meter = ReplyMeter(model.config.limits)
        self._has_answer = False
        self._started_at = time.monotonic()
        self._first_output_at = 0.0

    def step(self, output: Output) -> Reply | None:
        """The reply for one output, or None if all of it is being held back."""
        self._last = output
        self._first_output_at = self._first_output_at or time.monotonic()
        if output.logprobs:
            self._meter.add(output)
            self._logprobs += spoken_logprobs(output)
        if output.events is None:
            return self._reply(_readable(output.text)) if output.text else None
        folded = self._calls.fold(output.events)
        content, reasoning = _readable(folded.content), _readable(folded.reasoning)
        calls = [_write_call(call) for call in folded.calls]
        if not (content or reasoning or calls):
            return None
        reply = self._reply(content, has_calls=bool(calls))
        reply.chat_deltas.add(content=content, reasoning_content=reasoning, tool_calls=calls)
        return reply

    def close(self) -> Reply:
        """The last reply of a stream: totals, timings and logprobs, and nothing already sent."""
        reply = self._reply("")
        reply.timing_prompt_processing = (self._first_output_at - self._started_at) * 1000
        reply.timing_token_generation = (time.monotonic() - self._first_output_at) * 1000
        if self._request.sampling.logprobs is not None:
            entries = encode_logprobs(self._logprobs, self._tokenizer)
            reply.logprobs = msgspec.json.encode({"content": entries})
        if self._looks_empty() and self._may_be_chat and isinstance(self._last.matched_stop, int):
            raise InvalidRequest(
                "the model ended at once, as it does when LocalAI sends a chat as bare text; "
                f"add {TEMPLATE_LINE} to its YAML"
            )
        if self._looks_empty():
            reply.chat_deltas.add(content=" ")  # Or LocalAI would run it five more times.
        return reply

    def collect(self, replies: Sequence[Reply]) -> Reply:
        """A whole stream, its closing reply included, as the answer to a unary call."""
        deltas = [delta for reply in replies for delta in reply.chat_deltas]
        merged = ChatDelta(
            content="".join(delta.content for delta in deltas),
            reasoning_content="".join(delta.reasoning_content for delta in deltas),
            tool_calls=[call for delta in deltas for call in delta.tool_calls],
        )
        whole = replies[-1]
        whole.message = b"".join(reply.message for reply in replies)
        del whole.chat_deltas[:]
        # A delta makes LocalAI skip its own post-processing and n > 1, so send one only at need.
        if merged.reasoning_content or self._parses_calls or self._looks_empty():
            whole.chat_deltas.append(merged)
        return whole

    def _reply(self, content: str, has_calls: bool = False) -> Reply:
        self._has_answer = self._has_answer or has_calls or bool(content.strip())
        return Reply(
            message=b"" if self._deltas_only else content.encode(),
            tokens=self._last.num_tokens,
            prompt_tokens=self._last.prompt.num_tokens,
        )

    def _looks_empty(self) -> bool:
        reached_limit = self._last.num_tokens == self._request.sampling.max_tokens
        return not self._has_answer and (
            isinstance(self._request.prompt, Chat) or not reached_limit
        )


def _readable(text: str) -> str:
    """LocalAI's UTF-8 decoder jams on U+FFFD, and loses the rest of the stream."""
    return text.replace("\ufffd", "?")


def _write_call(call: ToolCall) -> ToolCallDelta:
    return ToolCallDelta(index=call.index, id=call.id, name=call.name, arguments=call.arguments)
