"""One sequence's outputs as a choice of a chat completion."""

from typing import Any

from ....common.parsing import (
    CallArguments,
    CallEnd,
    CallFailed,
    CallStart,
    Content,
    Event,
    Reasoning,
    WholeCalls,
)
from ....common.pipeline.logprobs import encode_logprobs, spoken_logprobs
from ....common.pipeline.request import Output
from ....common.text.tokenizer import Tokenizer


class ChatChoice:
    def __init__(self, index: int, tokenizer: Tokenizer) -> None:
        self._index = index
        self._tokenizer = tokenizer
        self._has_begun = False
        self._has_calls = False
        self._has_broken_call = False

    def chunk(self, output: Output) -> dict[str, Any] | None:
        delta = self._begin() | self._write_delta(output.parsed)
        if not (delta or output.logprobs or output.finish_reason):
            return None
        return self._choice([output], "delta", delta)

    def empty_chunk(self) -> dict[str, Any]:
        delta = self._begin() | {"content": ""}
        return {"index": self._index, "delta": delta, "logprobs": None, "finish_reason": None}

    def whole(self, outputs: list[Output]) -> dict[str, Any]:
        folded = WholeCalls().fold(event for output in outputs for event in output.parsed)
        content, reasoning = folded.content, folded.reasoning
        calls = [_write_call(call.id, call.name, call.arguments) for call in folded.calls]
        self._has_calls = bool(calls)
        message = {"role": "assistant", "content": content or (None if calls else "")}
        message |= {"reasoning_content": reasoning} if reasoning else {}
        message |= {"tool_calls": calls} if calls else {}
        return self._choice(outputs, "message", message)

    def _begin(self) -> dict[str, Any]:
        """What only the first chunk has."""
        is_first, self._has_begun = not self._has_begun, True
        return {"role": "assistant", "content": ""} if is_first else {}

    def _write_delta(self, events: list[Event]) -> dict[str, Any]:
        delta: dict[str, Any] = {}
        calls: dict[int, dict[str, Any]] = {}
        for event in events:
            match event:
                case Content(text):
                    delta["content"] = delta.get("content", "") + text
                case Reasoning(text):
                    delta["reasoning_content"] = delta.get("reasoning_content", "") + text
                case CallStart(index, id, name):
                    calls[index] = {"index": index} | _write_call(id, name, "")
                case CallArguments(index, text):
                    call = calls.setdefault(index, {"index": index, "function": {"arguments": ""}})
                    call["function"]["arguments"] += text
                case CallEnd():
                    self._has_calls = True
                case CallFailed():
                    self._has_broken_call = True
        if calls:
            delta["tool_calls"] = list(calls.values())
        return delta

    def _choice(self, outputs: list[Output], key: str, value: dict[str, Any]) -> dict[str, Any]:
        reason = outputs[-1].finish_reason
        if reason == "stop" and self._has_broken_call:
            reason = "length"  # Its deltas cannot be taken back, and clients know this as a cut.
        elif reason == "stop" and self._has_calls:
            reason = "tool_calls"
        logprobs = None
        if outputs[0].logprobs is not None:
            entries = [entry for output in outputs for entry in spoken_logprobs(output)]
            logprobs = {"content": encode_logprobs(entries, self._tokenizer)}
        return {"index": self._index, key: value, "logprobs": logprobs, "finish_reason": reason}


def _write_call(id: str, name: str, arguments: str) -> dict[str, Any]:
    return {"id": id, "type": "function", "function": {"name": name, "arguments": arguments}}
