"""A seeded, time-boxed mix of good, bad and cancelled requests.

Run `python -m tests.programs.soak --help`.

Its last part adds heavy requests, engine kills and reloads. It fails on a wrong or crossed reply,
on a leaked task, slot or descriptor, and on memory that grows after warm-up.
"""

import argparse
import asyncio
import gc
import json
import random
import re
import sys
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import grpc
import psutil

from enginebay.services.grpc.rpc import Stub
from enginebay.services.localai.client import CHANNEL_OPTIONS, SERVICE, free_address
from tests.checkpoints import GRANITE, SMOLLM, fetch
from tests.harness import (
    WEATHER,
    Answer,
    Code,
    chat,
    raw,
    read_url,
    run_server,
    script,
    wait_until_gone,
)
from tests.programs.heavy import YES_OR_NO, optional_letters

WARM_UP = 0.2
STORM = 0.3
MAX_GROWTH = 0.05
# The client can keep a connection open after a cancelled call. A leak grows with the requests.
SLACK = {"descriptors": 3}
MAX_STORM_GROWTH_BYTES = 60e6
# The real engine gets a cache of just one context, so it preempts often and a lost block shows.
CONTEXT = 1024
KV_BYTES_PER_TOKEN = 30 * 3 * (2 * 64 + 2) * 4  # Each head has a key, a value and their scales.
BAD_REQUESTS = (
    raw("Hi", LogitBias='{"9999999": 1}'),
    raw("Hi", Grammar="root ::= ("),
    raw("Hi", Temperature=float("nan")),
    raw(" word" * 2 * CONTEXT),
    raw(""),
    chat("Hi", Tools="[{"),
    chat("Hi", Images=["not an image"]),
)
OUTAGE = (Code.UNAVAILABLE, Code.ABORTED, Code.FAILED_PRECONDITION)


def heavy_request(rng):
    """A method, its request, and the status that it must end with."""
    match rng.randrange(4):
        case 0:
            grammar = optional_letters(rng.randint(15_000, 30_000))
            return "Predict", raw("Hi", Grammar=grammar), Code.INVALID_ARGUMENT
        case 1:
            return "TokenizeString", raw("Some words. " * rng.randint(10**4, 10**5)), Code.OK
        case 2:
            return "Predict", chat(*"a" * 20_000), Code.INVALID_ARGUMENT
        case _:
            return "Predict", raw("a" * 20_000_000), Code.INVALID_ARGUMENT


class Storm:
    """Sends heavy requests, and between them kills the engine or reloads the model."""

    def __init__(self, server, work):
        self._server, self._work = server, work
        self.phase = 0
        """Odd during an outage, which is the only excuse for a request to fail."""

    def run(self, rng, seconds):
        counts, deadline = Counter(), time.monotonic() + seconds
        while not counts or time.monotonic() < deadline:
            for name, outage in (("kills", self._kill), ("reloads", self._reload)):
                requests = [heavy_request(rng) for _ in range(2)]
                calls = [self._server.future(method, request) for method, request, _ in requests]
                assert [call.code() for call in calls] == [code for _, _, code in requests]
                self.phase += 1
                outage()
                self._server.predict(raw("Hi", Tokens=1))
                self.phase += 1
                counts.update({name: 1, "heavy": len(calls)})
        return counts

    def _kill(self):
        engine = self._server.engine_process()
        engine.kill()
        wait_until_gone([engine])

    def _reload(self):
        self._server.call("Free")
        self._work.load(self._server)


def summary(answer):
    return answer.message or answer.content, answer.reasoning, answer.calls


class ScriptedWork:
    """Every request has an answer of its own, so a crossed reply cannot pass."""

    concurrency = 32
    failing = raw(script("Half", fault="error"))

    def __init__(self, server):
        self.load(server)

    def load(self, server):
        options = ["reasoning_format:think"]
        server.load_model(fetch(GRANITE, weights=False), MaxModelLen=CONTEXT, Options=options)

    def good(self, rng):
        text = " ".join(f"é{rng.getrandbits(20)}" for _ in range(rng.randint(1, 6)))
        call = json.dumps({"name": "get_weather", "arguments": {"city": text}})
        return rng.choice(
            [
                (raw(script(text)), (text, "", [])),
                (raw(script(f"{text}STOP more"), StopPrompts=["STOP"]), (text, "", [])),
                (chat(script(f"<think>{text}</think>{text}")), (text, text, [])),
                (
                    chat(script(f"<tool_call>{call}</tool_call>"), tools=[WEATHER]),
                    ("", "", [("get_weather", {"city": text})]),
                ),
            ]
        )

    def endless(self, rng):
        return raw(script(" a", repeat=CONTEXT, interval=0.01))


class RealWork:
    """Each request must give, in the crowd, what it gave alone."""

    concurrency = 12
    failing = None

    def __init__(self, server):
        self.load(server)
        topics = ["cats", "rain", "music", "bread", "Rome", "chess"]
        requests = [
            options
            for index, topic in enumerate(topics)
            for options in (
                chat(f"Tell me about {topic}.", Tokens=4 + 3 * index),
                raw(f"I like {topic}. " * 8 * index + "Why?", Tokens=8, Logprobs=2, TopLogprobs=2),
                raw(f"A word on {topic}:", Tokens=10, Temperature=0.8, TopK=20, Seed=index),
                raw(f"Do you like {topic}?", Grammar='root ::= " " ("yes" | "no") [.!]'),
            )
        ]
        self._known = [(options, summary(server.predict(options))) for options in requests]

    def load(self, server):
        engine_args = {"kv_cache_memory_bytes": CONTEXT * KV_BYTES_PER_TOKEN}
        server.load_model(fetch(SMOLLM), engine_args, MaxModelLen=CONTEXT, DType="float32")

    def good(self, rng):
        return rng.choice(self._known)

    def endless(self, rng):
        return raw(f"{rng.getrandbits(64)} " * rng.randint(1, 6), IgnoreEOS=True)


async def send_one(stub, work, rng):
    """Returns the kind of request that it was; raises if the reply was wrong."""
    kind = rng.choices(["unary", "stream", "bad", "cancelled", "failing"], [35, 35, 14, 14, 2])[0]
    if kind == "cancelled":
        call = stub.PredictStream(work.endless(rng))
        await (call.read() if rng.random() < 0.5 else asyncio.sleep(rng.random() / 100))
        call.cancel()
    elif kind in ("bad", "failing"):
        fails = kind == "failing" and work.failing
        call = stub.Predict(work.failing if fails else rng.choice(BAD_REQUESTS))
        if await call.code() in OUTAGE:
            await call
        assert await call.code() == (Code.INTERNAL if fails else Code.INVALID_ARGUMENT)
        kind = "failing" if fails else "bad"
    else:
        options, expected = work.good(rng)
        if kind == "unary":
            replies = [await stub.Predict(options)]
        else:
            replies = [reply async for reply in stub.PredictStream(options)]
        assert summary(Answer(replies)) == expected, (options, replies)
    return kind


async def send_through(storm, stub, work, rng):
    phase = storm.phase
    try:
        return await send_one(stub, work, rng)
    except grpc.RpcError as error:
        if error.code() not in OUTAGE or (phase == storm.phase and phase % 2 == 0):
            raise
        await asyncio.sleep(0.2)
        return "interrupted"


async def send_many(address, work, storm, rng, requests, is_over):
    counts = Counter()
    numbers = iter(range(requests))

    async def worker(rng):
        while not is_over():
            # LocalAI opens a connection for each call. At this rate, that would use up the ports.
            options = [*CHANNEL_OPTIONS, ("grpc.use_local_subchannel_pool", 1)]
            async with grpc.aio.insecure_channel(address, options) as channel:
                stub = Stub(channel, SERVICE)
                for _ in range(rng.randint(1, 20)):
                    if next(numbers, None) is None or is_over():
                        return
                    counts.update([await send_through(storm, stub, work, rng)])

    await asyncio.gather(*(worker(random.Random(rng.random())) for _ in range(work.concurrency)))
    return counts


def measure(server, http):
    gc.collect()  # grpc.aio keeps a closed channel connected until its cancelled calls are freed.
    # This needs every block of the real engine's cache, so it would wait for ever on a lost one.
    server.call("Predict", raw(" a" * (CONTEXT - 2), Tokens=1), timeout=120)
    server.predict(raw("Hi", Grammar=YES_OR_NO, Tokens=1))  # So that the grammar worker runs.
    server.wait_for_state("READY", timeout=10)
    metrics = read_url(f"http://{http}/metrics").decode()
    gauges = re.findall(r"^enginebay_(requests_[wr]\w+|asyncio_tasks) (\S+)", metrics, re.M)
    processes = [psutil.Process(server.process.pid), *server.descendants()]
    counts = {name: float(value) for name, value in gauges}
    assert len(counts) == 3
    counts["descriptors"] = sum(process.num_fds() for process in processes)
    return counts, sum(process.memory_info().rss for process in processes)


def measure_without_leaks(server, http, before):
    deadline = time.monotonic() + 30  # Connections take a moment to close.
    while True:
        after, memory = measure(server, http)
        if all(after[name] <= before[name] + SLACK.get(name, 0) for name in before):
            assert after["requests_waiting"] == after["requests_running"] == 0
            return after, memory
        assert time.monotonic() < deadline, (before, after)


def soak(engine, requests, seconds, storm_seconds, seed=0):
    rng, http = random.Random(seed), free_address()
    with (
        run_server("--http", http, "--log-level=warning", engine=engine) as server,
        asyncio.Runner() as loop,
    ):
        work = (ScriptedWork if engine == "scripted" else RealWork)(server)
        storm = Storm(server, work)

        def send(count, is_over):
            return loop.run(send_many(server.address, work, storm, rng, count, is_over))

        def run(share):
            deadline = time.monotonic() + seconds * share
            return send(round(requests * share), lambda: time.monotonic() > deadline)

        started_at = time.monotonic()
        counts = run(WARM_UP)
        before, warm_memory = measure(server, http)
        counts += run(1 - WARM_UP - STORM)
        after, memory = measure_without_leaks(server, http, before)
        with ThreadPoolExecutor(1) as pool:
            raging = pool.submit(storm.run, random.Random(seed), storm_seconds)
            counts += send(10**9, raging.done) + raging.result()
        _, last_memory = measure_without_leaks(server, http, before)
        assert "Traceback" not in server.log
    report = {
        "requests": counts.total(),
        **counts,
        "seconds": round(time.monotonic() - started_at),
        "after_warm_up": before | {"megabytes": round(warm_memory / 1e6)},
        "before_the_storm": after | {"megabytes": round(memory / 1e6)},
        "megabytes_at_the_end": round(last_memory / 1e6),
    }
    assert memory <= warm_memory * (1 + MAX_GROWTH), report
    assert last_memory <= memory * (1 + MAX_GROWTH) + MAX_STORM_GROWTH_BYTES, report
    return report


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--engine", choices=["scripted", "transformers"], default="scripted")
    parser.add_argument("--requests", type=int, default=10**7)
    parser.add_argument("--minutes", type=float, default=20)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    seconds = args.minutes * 60
    report = soak(args.engine, args.requests, seconds, seconds * STORM, args.seed)
    json.dump(report, sys.stdout, indent=2)
