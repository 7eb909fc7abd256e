import asyncio
import itertools

import pytest

from enginebay.services.bench.load import RequestFailed, Run, Trace, run_load
from enginebay.services.bench.summary import Latency, Summary
from enginebay.services.bench.workload import Kind, Workload


def test_figures_of_a_known_run():
    traces = [
        Trace(0, [1, 2, 5], ended_at=6, num_tokens=5),
        Trace(1, [4], ended_at=4, num_tokens=3),
        Trace(0, [9], ended_at=9, num_tokens=1, error="cut"),
    ]
    summary = Summary.of(Run(traces, seconds=10, cpu_seconds=2))
    assert (summary.num_completed, summary.num_failed, summary.first_error) == (2, 1, "cut")
    assert (summary.requests_per_second, summary.tokens_per_second) == (0.2, 0.8)
    assert summary.cpu_us_per_token == 250_000
    assert summary.time_to_first_token == summary.inter_token == Latency(2000, 2000, 2980)
    assert summary.time_per_token == Latency(1000, 1000, 1000)
    assert summary.end_to_end.median == 4500


@pytest.mark.parametrize("kind", Kind)
def test_variants_differ_only_at_the_start_and_repeat(kind):
    workload = Workload(kind=kind, num_requests=4, prompt_tokens=20, prefix_tokens=30)
    first, second = workload.jobs(0), workload.jobs(1)
    assert first == workload.jobs(0)
    assert len({job.text for job in first + second}) == 8
    for a, b in zip(first, second, strict=True):
        assert a.text.split()[:3] != b.text.split()[:3]
        assert a.text.split()[-15:] == b.text.split()[-15:]
    columns = zip(*(job.text.split() for job in first), strict=True)
    shared = list(itertools.takewhile(lambda words: len(set(words)) == 1, columns))
    assert len(shared) == (30 if kind == Kind.PREFIX else 0)


class Counting:
    def __init__(self):
        self.num_started = self.num_open = self.most_open = 0

    async def run(self, job, trace):
        self.num_started += 1
        if self.num_started == 2:
            raise RequestFailed("no")
        self.num_open += 1
        self.most_open = max(self.most_open, self.num_open)
        for _ in range(3):
            await asyncio.sleep(0)
            trace.note_arrival()
        self.num_open -= 1


async def test_concurrency_is_kept_and_messages_stand_in_for_a_missing_count():
    client = Counting()
    summary = Summary.of(await run_load(client, Workload(num_requests=9).jobs(), concurrency=3))
    assert client.most_open == 3
    assert (summary.num_completed, summary.num_failed, summary.num_tokens) == (8, 1, 24)


async def test_a_rate_spreads_the_requests():
    run = await run_load(Counting(), Workload(num_requests=200).jobs(), rate=2000)
    assert run.traces[-1].started_at - run.traces[0].started_at == pytest.approx(0.1, rel=0.3)
