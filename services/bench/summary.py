"""A run's figures. Failed requests are counted, and left out of all the others."""

import itertools
import statistics
from collections.abc import Iterable
from typing import Self

from msgspec import Struct

from .load import Run


class Latency(Struct, frozen=True):
    """In milliseconds."""

    mean: float
    median: float
    p99: float

    @classmethod
    def of(cls, seconds: Iterable[float]) -> Self | None:
        values = [value * 1000 for value in seconds]
        if not values:
            return None
        p99 = (
            statistics.quantiles(values, n=100, method="inclusive")[98] if values[1:] else values[0]
        )
        return cls(statistics.fmean(values), statistics.median(values), p99)


class Summary(Struct, frozen=True, kw_only=True):
    num_completed: int
    num_failed: int
    first_error: str
    seconds: float
    num_prompt_tokens: int
    num_tokens: int
    num_messages: int
    requests_per_second: float
    tokens_per_second: float
    cpu_us_per_token: float | None
    time_to_first_token: Latency | None
    time_per_token: Latency | None
    inter_token: Latency | None
    end_to_end: Latency | None

    @classmethod
    def of(cls, run: Run) -> Self:
        done = [trace for trace in run.traces if not trace.error]
        num_tokens = sum(trace.num_tokens for trace in done)
        cpu = run.cpu_seconds
        return cls(
            num_completed=len(done),
            num_failed=len(run.traces) - len(done),
            first_error=next((trace.error for trace in run.traces if trace.error), ""),
            seconds=run.seconds,
            num_prompt_tokens=sum(trace.num_prompt_tokens for trace in done),
            num_tokens=num_tokens,
            num_messages=sum(len(trace.arrivals) for trace in done),
            requests_per_second=len(done) / run.seconds,
            tokens_per_second=num_tokens / run.seconds,
            cpu_us_per_token=cpu * 1e6 / num_tokens if cpu is not None and num_tokens else None,
            time_to_first_token=Latency.of(t.arrivals[0] - t.started_at for t in done),
            time_per_token=Latency.of(
                (t.arrivals[-1] - t.arrivals[0]) / (t.num_tokens - 1)
                for t in done
                if t.num_tokens > 1 and len(t.arrivals) > 1
            ),
            inter_token=Latency.of(b - a for t in done for a, b in itertools.pairwise(t.arrivals)),
            end_to_end=Latency.of(t.ended_at - t.started_at for t in done),
        )

    @property
    def latencies(self) -> dict[str, Latency | None]:
        return {
            "Time to first token": self.time_to_first_token,
            "Time per token": self.time_per_token,
            "Inter-token latency": self.inter_token,
            "End-to-end latency": self.end_to_end,
        }
