"""One sequence's steps to its outputs: detokenize, match stop strings, parse."""

from collections.abc import Collection, Sequence

from ..engine import PromptInfo, Step
from ..parsing import Content, Event
from ..parsing.prefill import Parser
from ..text.detokenizer import Detokenizer
from ..text.stop import AnswerStopMatcher, StopMatcher
from .request import Output

NO_PROMPT = PromptInfo(0)
Stops = StopMatcher | AnswerStopMatcher


class SequenceDecoder:
    def __init__(
        self,
        index: int,
        *,
        prompt_token_ids: Sequence[int] = (),
        stop_token_ids: Collection[int],
        min_tokens: int,
        detokenizer: Detokenizer | None,
        stops: Stops | None,
        parser: Parser | None,
        may_force_end: bool = False,
    ) -> None:
        """With `may_force_end`, a stop token at the limit can be one that cuts the text short."""
        self._may_force_end = may_force_end
        self._index = index
        self._prompt_token_ids = prompt_token_ids
        self._stop_token_ids = stop_token_ids
        self._min_tokens = min_tokens
        self._detokenizer = detokenizer
        self._stops = stops
        self._parser = parser
        self._prompt = NO_PROMPT
        self._num_tokens = 0

    def feed(self, step: Step) -> Output | None:
        """None if the step brought no token and no end."""
        token_ids, logprobs, reason = step.token_ids, step.logprobs, step.finish_reason
        self._prompt = step.prompt or self._prompt
        if not token_ids and not reason:
            return None
        matched: str | int | None = None
        spoken = token_ids
        if reason and token_ids and token_ids[-1] in self._stop_token_ids:
            spoken = token_ids[:-1]
            if reason == "stop" or not self._may_force_end:
                reason, matched = "stop", token_ids[-1]

        text = ""
        if self._detokenizer and self._stops:
            text, count = self._read_up_to_stop(spoken, self._detokenizer, self._stops)
            if self._stops.match is not None:
                token_ids, logprobs = token_ids[:count], logprobs and logprobs[:count]
            elif reason:
                text += self._stops.finish() + self._detokenizer.finish()
            if self._stops.match is not None:
                reason, matched = "stop", self._stops.match
        elif self._detokenizer:
            text = self._detokenizer.feed(spoken)
            text += self._detokenizer.finish() if reason else ""

        events = self._parser.feed(text) if self._parser else None
        if reason and self._parser:
            events = [*(events or ()), *self._finish(self._parser, reason, matched)]
        self._num_tokens += len(token_ids)
        progress = self._prompt, self._num_tokens, reason, matched, self._prompt_token_ids
        return Output(
            self._index, token_ids, text, events, logprobs, *progress, step.kv_transfer_params
        )

    def _finish(self, parser: Parser, reason: str, matched: str | int | None) -> list[Event]:
        # A stop string says nothing of whether the model had finished.
        events = parser.finish(None if isinstance(matched, str) else reason)
        stops = self._stops
        if isinstance(stops, AnswerStopMatcher) and not stops.has_seen_answer:
            return [Content(stops.cut(e.text)) if isinstance(e, Content) else e for e in events]
        return events

    def _read_up_to_stop(
        self, token_ids: list[int], detokenizer: Detokenizer, stops: Stops
    ) -> tuple[str, int]:
        """Token by token, so that text and counts do not depend on how steps were merged."""
        pieces: list[str] = []
        for count, token_id in enumerate(token_ids, self._num_tokens + 1):
            piece = detokenizer.feed((token_id,))
            pieces.append(stops.skip(piece) if count <= self._min_tokens else stops.feed(piece))
            if stops.match is not None:
                break
        return "".join(pieces), len(pieces)
