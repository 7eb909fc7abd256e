"""One sequence's outputs as a choice of a text completion."""

import codecs
from typing import Any, ClassVar

from ...common.pipeline.request import Output
from ...common.text.logprobs import describe_logprob, spoken_logprobs
from ...common.text.tokenizer import Tokenizer


class TextChoice:
    id_prefix: ClassVar = "cmpl"
    whole_object: ClassVar = "text_completion"
    chunk_object: ClassVar = "text_completion"

    def __init__(self, index: int, tokenizer: Tokenizer) -> None:
        self._index = index
        self._tokenizer = tokenizer
        # Offsets count characters, and a token may hold only part of one.
        self._characters = codecs.getincrementaldecoder("utf-8")("replace")
        self._offset = 0

    def chunk(self, output: Output) -> dict[str, Any] | None:
        return (
            self.whole([output]) if output.text or output.logprobs or output.finish_reason else None
        )

    def whole(self, outputs: list[Output]) -> dict[str, Any]:
        return {
            "index": self._index,
            "text": "".join(output.text for output in outputs),
            "logprobs": None if outputs[0].logprobs is None else self._write_logprobs(outputs),
            "finish_reason": outputs[-1].finish_reason,
        }

    def _write_logprobs(self, outputs: list[Output]) -> dict[str, Any]:
        entries = [
            describe_logprob(entry, self._tokenizer)
            for output in outputs
            for entry in spoken_logprobs(output)
        ]
        offsets = []
        for entry in entries:
            offsets.append(self._offset)
            self._offset += len(self._characters.decode(bytes(entry["bytes"])))
        return {
            "tokens": [entry["token"] for entry in entries],
            "token_logprobs": [entry["logprob"] for entry in entries],
            "top_logprobs": [
                {token["token"]: token["logprob"] for token in (*entry["top_logprobs"], entry)}
                for entry in entries
            ],
            "text_offset": offsets,
        }
