"""What a check is given, and what it finds. Both cross to the worker's process as JSON."""

import enum

from msgspec import Struct

Rows = list[tuple[str, str]]


class Verdict(enum.StrEnum):
    SERVED = "served"
    HANDED_OVER = "handed over"
    NOT_OURS = "not ours"
    WILL_FAIL = "will fail"
    UNCHECKED = "unchecked"
    """Nothing is known to be wrong, but a part of the check could not run."""


class Case(Struct, frozen=True):
    """A model to check."""

    path: str
    index: int = 0
    """Its place in the file, which may hold a list."""
    backends_dir: str | None = None


class Report(Struct):
    verdict: Verdict = Verdict.SERVED
    reasons: list[str] = []
    problems: list[str] = []
    """Mistakes that the load survives, and logs as errors."""
    warnings: list[str] = []
    facts: Rows = []

    @property
    def is_bad(self) -> bool:
        return self.verdict == Verdict.WILL_FAIL or bool(self.problems)

    def conclude(self, verdict: Verdict, reason: str) -> None:
        """A failure outranks every other verdict."""
        if verdict != self.verdict and self.verdict != Verdict.WILL_FAIL:
            self.verdict, self.reasons = verdict, []
        if verdict == self.verdict and reason not in self.reasons:
            self.reasons.append(reason)
