"""Sends jobs at a fixed concurrency or rate, and notes when each part of each answer arrives."""

import asyncio
import contextlib
import random
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Protocol

import psutil

from .workload import Job


class RequestFailed(Exception):
    pass


@dataclass(slots=True)
class Trace:
    """One request. Times are those of `time.perf_counter`."""

    started_at: float
    arrivals: list[float] = field(default_factory=list)
    """The arrival time of each message that held output."""
    ended_at: float = 0.0
    num_tokens: int = 0
    num_prompt_tokens: int = 0
    error: str = ""

    def note_arrival(self) -> None:
        self.arrivals.append(time.perf_counter())


class Client(Protocol):
    async def run(self, job: Job, trace: Trace) -> None:
        """Note each arrival and the counts in `trace`, or raise `RequestFailed`."""


@dataclass(frozen=True, slots=True)
class Run:
    traces: list[Trace]
    seconds: float
    cpu_seconds: float | None = None
    """The CPU time that the server used during the run."""


async def run_load(
    client: Client,
    jobs: Sequence[Job],
    *,
    concurrency: int | None = None,
    rate: float | None = None,
    seed: int = 0,
    pid: int | None = None,
    on_done: Callable[[], None] = lambda: None,
) -> Run:
    """With neither `concurrency` nor `rate`, all jobs start at once."""
    slots = asyncio.Semaphore(concurrency or len(jobs))
    gaps = random.Random(seed)

    async def send(job: Job, trace: Trace) -> None:
        try:
            await client.run(job, trace)
            trace.error = "" if trace.arrivals else "the stream was empty"
        except RequestFailed as error:
            trace.error = str(error) or "the request failed"
        trace.ended_at = time.perf_counter()
        trace.num_tokens = trace.num_tokens or len(trace.arrivals)
        slots.release()
        on_done()

    traces = []
    cpu_before = cpu_seconds(pid) if pid else 0.0
    due = started_at = time.perf_counter()
    async with asyncio.TaskGroup() as tasks:
        for job in jobs:
            if rate:
                await asyncio.sleep(due - time.perf_counter())
            await slots.acquire()
            # At a rate the clock starts when a request is due, or a slow server would hide a queue.
            traces.append(Trace(min(due, time.perf_counter()) if rate else time.perf_counter()))
            tasks.create_task(send(job, traces[-1]))
            due += gaps.expovariate(rate) if rate else 0.0
    seconds = time.perf_counter() - started_at
    return Run(traces, seconds, cpu_seconds(pid) - cpu_before if pid else None)


def cpu_seconds(pid: int) -> float:
    """What the process and its descendants have used, those that have ended included."""
    total = 0.0
    with contextlib.suppress(psutil.NoSuchProcess):
        root = psutil.Process(pid)
        for process in (root, *root.children(recursive=True)):
            with contextlib.suppress(psutil.NoSuchProcess):
                times = process.cpu_times()
                total += times.user + times.system + times.children_user + times.children_system
    return total
