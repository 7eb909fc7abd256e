"""One sequence's outputs as a choice of a text completion."""

import codecs

from ....common.engine import TokenLogprob
from ....common.pipeline.logprobs import describe_prompt_logprobs, finite, spoken_logprobs
from ....common.pipeline.request import Output
from ....common.text.tokenizer import Tokenizer
from ..shared.wire import JsonObject
from .request import TextBody


class TextChoice:
    def __init__(self, index: int, tokenizer: Tokenizer, body: TextBody, prompt: object) -> None:
        self._index = index
        self._tokenizer = tokenizer
        self._body = body
        self._prompt = prompt
        self._has_begun = False
        # Offsets count characters, and a token may hold only part of one.
        self._characters = codecs.getincrementaldecoder("utf-8")("replace")
        self._offset = 0

    def chunk(self, output: Output) -> JsonObject | None:
        has_news = output.text or output.logprobs or output.finish_reason
        return self.whole([output]) if has_news else None

    def empty_chunk(self) -> JsonObject:
        return {"index": self._index, "text": "", "logprobs": None, "finish_reason": None}

    def whole(self, outputs: list[Output]) -> JsonObject:
        body, first = self._body, outputs[0]
        is_first, self._has_begun = not self._has_begun, True
        echoes = is_first and body.echo
        text = "".join(output.text for output in outputs)
        choice = {
            "index": self._index,
            "text": self._prompt_text(first) + text if echoes else text,
            "logprobs": None if body.logprobs is None else self._write_logprobs(outputs, echoes),
            "finish_reason": outputs[-1].finish_reason,
        }
        if is_first and body.prompt_logprobs is not None:
            scored = first.prompt.logprobs or []
            choice["prompt_logprobs"] = describe_prompt_logprobs(scored, self._tokenizer)
        return choice

    def _prompt_text(self, output: Output) -> str:
        if isinstance(self._prompt, str):
            return self._prompt
        return self._tokenizer.decode(output.prompt_token_ids)

    def _write_logprobs(self, outputs: list[Output], echoes: bool) -> JsonObject:
        first = outputs[0]
        # An evaluation harness finds the prompt's end by counting back from the last entry, so an
        # echo keeps the entry of a stop token.
        own = (o.logprobs or [] if self._body.echo else spoken_logprobs(o) for o in outputs)
        entries = [entry for logprobs in own for entry in logprobs]
        unscored = []
        if echoes:
            # Nothing predicts the prompt's first token.
            unscored, entries = first.prompt_token_ids[:1], (first.prompt.logprobs or []) + entries
        token_ids = [*unscored, *(entry.token_id for entry in entries)]
        return {
            "tokens": list(map(self._spell, token_ids)),
            "token_logprobs": [None] * len(unscored) + [finite(e.logprob) for e in entries],
            "top_logprobs": [None] * len(unscored) + list(map(self._write_top, entries)),
            "text_offset": list(map(self._advance, token_ids)),
        }

    def _write_top(self, entry: TokenLogprob) -> dict[str, float]:
        """Tokens that spell the same text share a key, which the likeliest of them keeps."""
        top: dict[str, float] = {}
        for token_id, logprob in (
            *entry.top[: self._body.logprobs],
            (entry.token_id, entry.logprob),
        ):
            top.setdefault(self._spell(token_id), finite(logprob))
        return top

    def _spell(self, token_id: int) -> str:
        """A token that is only part of a character is written as OpenAI writes it."""
        spelling = self._tokenizer.token_bytes(token_id)
        try:
            return spelling.decode()
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in spelling)

    def _advance(self, token_id: int) -> int:
        """Where the token begins in the choice's text. A BOS that encoding added is not in it."""
        offset, spelling = self._offset, self._tokenizer.token_bytes(token_id)
        is_added = offset == 0 and token_id in self._tokenizer.framing_ids
        if not (is_added and self._lacks(spelling)):
            self._offset += len(self._characters.decode(spelling))
        return offset

    def _lacks(self, spelling: bytes) -> bool:
        return isinstance(self._prompt, str) and not self._prompt.startswith(spelling.decode())
