"""What the process has done: Prometheus metrics, and one log line for each request."""

import asyncio
import logging
import time
from types import TracebackType
from typing import Self

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram

from ..engine import PromptInfo
from ..errors import EnginebayError
from .request import Output

log = logging.getLogger("enginebay.requests")

SECONDS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 300)

REGISTRY = CollectorRegistry()
REQUESTS = Counter(
    "enginebay_requests", "Requests, by how they ended.", ["kind", "finish"], registry=REGISTRY
)
WAITING = Gauge("enginebay_requests_waiting", "Requests with no output yet.", registry=REGISTRY)
RUNNING = Gauge("enginebay_requests_running", "Requests that are generating.", registry=REGISTRY)
TASKS = Gauge("enginebay_asyncio_tasks", "Tasks on the front's event loop.", registry=REGISTRY)
TASKS.set_function(lambda: len(asyncio.all_tasks()))
ENGINE_UP = Gauge(
    "enginebay_engine_up", "1 while an engine is loaded and alive.", registry=REGISTRY
)
ENGINE_RESTARTS = Counter(
    "enginebay_engine_restarts", "Restarts of an engine that died or hung.", registry=REGISTRY
)
PROMPT_TOKENS = Counter("enginebay_prompt_tokens", "Prompt tokens.", registry=REGISTRY)
CACHED_TOKENS = Counter(
    "enginebay_cached_tokens", "Prompt tokens found in the prefix cache.", registry=REGISTRY
)
GENERATED_TOKENS = Counter("enginebay_generated_tokens", "Generated tokens.", registry=REGISTRY)
TIME_TO_FIRST_TOKEN = Histogram(
    "enginebay_time_to_first_token_seconds",
    "From a request's arrival to its first token.",
    buckets=SECONDS,
    registry=REGISTRY,
)
INTER_TOKEN_TIME = Histogram(
    "enginebay_inter_token_seconds",
    "Each request's mean time between tokens.",
    buckets=SECONDS,
    registry=REGISTRY,
)


class Totals:
    """One model's counts, for GetMetrics and the gateways' gauges."""

    def __init__(self) -> None:
        self.prompt_tokens = 0
        self.generated_tokens = 0
        self.tokens_per_second = 0.0
        """Of the latest request that generated."""
        self.num_running = 0
        """The sequences of the open requests that have had a token."""


class RequestRecord:
    """Follows one request. It is written out once, at the end, to keep the token path cheap."""

    def __init__(self, id: str, kind: str, totals: Totals, num_sequences: int = 1) -> None:
        self._id = id
        self._kind = kind
        self._totals = totals
        self._num_sequences = num_sequences
        self._started_at = time.monotonic()
        self._first_token_at: float | None = None
        self.prompt = PromptInfo(0)
        self.num_tokens = 0
        self._finish_reasons: list[str] = []

    def __enter__(self) -> Self:
        WAITING.inc()
        return self

    def add(self, output: Output) -> None:
        if self._first_token_at is None:
            self._first_token_at = time.monotonic()
            self.prompt = output.prompt
            WAITING.dec()
            RUNNING.inc()
            self._totals.num_running += self._num_sequences
        self.num_tokens += len(output.token_ids)
        if output.finish_reason:
            self._finish_reasons.append(output.finish_reason)

    def __exit__(
        self, kind: object, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        now = time.monotonic()
        finish = self._describe_end(error)
        fields = {
            "id": self._id[:128],
            "finish": finish,
            "prompt_tokens": self.prompt.num_tokens,
            "cached_tokens": self.prompt.num_cached_tokens,
            "tokens": self.num_tokens,
            "total_ms": round((now - self._started_at) * 1000),
        }
        if self._first_token_at is None:
            WAITING.dec()
        else:
            RUNNING.dec()
            self._totals.num_running -= self._num_sequences
            TIME_TO_FIRST_TOKEN.observe(self._first_token_at - self._started_at)
            fields["ttft_ms"] = round((self._first_token_at - self._started_at) * 1000)
            if (num_gaps := self.num_tokens / self._num_sequences - 1) > 0:
                INTER_TOKEN_TIME.observe((now - self._first_token_at) / num_gaps)
            self._totals.tokens_per_second = self.num_tokens / (now - self._started_at)
        if isinstance(error, EnginebayError):
            fields["cause"], error.is_logged = error.cause, True
        REQUESTS.labels(self._kind, finish).inc()
        PROMPT_TOKENS.inc(self.prompt.num_tokens)
        CACHED_TOKENS.inc(self.prompt.num_cached_tokens)
        GENERATED_TOKENS.inc(self.num_tokens)
        self._totals.prompt_tokens += self.prompt.num_tokens
        self._totals.generated_tokens += self.num_tokens
        log.info(self._kind, extra={"fields": fields})

    def _describe_end(self, error: BaseException | None) -> str:
        if isinstance(error, Exception):
            return error.grpc_status.lower() if isinstance(error, EnginebayError) else "internal"
        if len(self._finish_reasons) == self._num_sequences:
            return "length" if "length" in self._finish_reasons else "stop"
        return "cancelled" if error else "done"
