"""Stop strings, matched across token borders."""

import bisect
from collections.abc import Iterable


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

    def finish(self) -> str:
        held, self._held = self._held, ""
        return held

    def _could_begin_stop(self, text: str, start: int) -> bool:
        if text[start] not in self._first_characters:
            return False
        suffix = text[start:]
        index = bisect.bisect_left(self._stops, suffix)
        return index < len(self._stops) and self._stops[index].startswith(suffix)
