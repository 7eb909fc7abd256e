"""Stop strings, matched across token borders."""

import bisect
from collections.abc import Collection, Iterable, Sequence
from itertools import cycle

from ..parsing.response_template import ResponseAnswerStart
from ..parsing.turn.answer_start import AnswerStart


class StopMatcher:
    """Passes text on up to the first stop string, holding back what may yet become one."""

    __slots__ = ("_first_characters", "_held", "_include_match", "_stops", "match")

    def __init__(self, stops: Iterable[str], *, include_match: bool = False) -> None:
        self._stops = sorted(set(stops))
        self._first_characters = frozenset(stop[0] for stop in self._stops)
        self._include_match = include_match
        self._held = ""
        self.match: str | None = None

    def feed(self, text: str) -> str:
        if not self._held and self._first_characters.isdisjoint(text):
            return text
        text = self._held + text
        found = [(start, stop) for stop in self._stops if (start := text.find(stop)) >= 0]
        if found:
            start, self.match = min(found)
            self._held = ""
            return text[: start + len(self.match) if self._include_match else start]
        cut = next((i for i in range(len(text)) if self._could_begin_stop(text, i)), len(text))
        self._held = text[cut:]
        return text[:cut]

    def skip(self, text: str) -> str:
        """Passes on text in which no stop string may fire."""
        return text

    def finish(self) -> str:
        held, self._held = self._held, ""
        return held

    def _could_begin_stop(self, text: str, start: int) -> bool:
        if text[start] not in self._first_characters:
            return False
        suffix = text[start:]
        index = bisect.bisect_left(self._stops, suffix)
        return index < len(self._stops) and self._stops[index].startswith(suffix)


class AnswerStopMatcher:
    """Matches stop strings in the answer alone, so that a model may think about them.

    A stop string that is one of `tokens` is meant as a stop token, and ends the reasoning too.
    """

    def __init__(
        self,
        stops: Collection[str],
        answer_start: AnswerStart | ResponseAnswerStart,
        *,
        tokens: Collection[str] = (),
        include_match: bool = False,
    ) -> None:
        self._answer_start = answer_start
        self._in_reasoning = StopMatcher(
            (stop for stop in stops if stop in tokens), include_match=include_match
        )
        self._in_answer = StopMatcher(stops, include_match=include_match)

    @property
    def match(self) -> str | None:
        return self._in_reasoning.match or self._in_answer.match

    @property
    def has_seen_answer(self) -> bool:
        return self._answer_start.is_found

    def feed(self, text: str) -> str:
        return self._match(self._answer_start.split(text))

    def skip(self, text: str) -> str:
        return "".join(self._answer_start.split(text))

    def finish(self) -> str:
        text = self._match(self._answer_start.finish())
        return text + self._in_reasoning.finish() + self._in_answer.finish()

    def cut(self, answer: str) -> str:
        """Applies the stop strings to reasoning that has turned out to be the answer."""
        return self._in_answer.feed(answer) + self._in_answer.finish()

    def _match(self, runs: Sequence[str]) -> str:
        """`runs` are reasoning and answer in turn. No stop string spans two of them."""
        text = ""
        matchers = cycle(
            [(self._in_reasoning, self._in_answer), (self._in_answer, self._in_reasoning)]
        )
        for run, (current, other) in zip(runs, matchers, strict=False):
            if run and not self.match:
                text += other.finish() + current.feed(run)
        return text
