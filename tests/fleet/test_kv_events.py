"""KV events and gauges from every engine, and the real smg routing a mixed fleet by them."""

import contextlib
import random
from concurrent.futures import ThreadPoolExecutor

import pytest
from tokenizers import Tokenizer

from tests.fleet.support import engine_args
from tests.harness import wait_until
from tests.services.http.support import check_gauges_follow_the_load, post, run_http
from tests.services.router.support import (
    CacheWatcher,
    check_events_follow_the_cache,
    run_gateway,
    warm,
)

# Their blocks hold 16, 128 and 1 tokens.
ARGS = {
    "transformers": {"kv_cache_memory_bytes": 16 << 20, "num_speculative_tokens": 0},
    "vllm": {"kv_cache_memory_bytes": 16 << 20},
    "sglang": {},
}


@pytest.fixture(scope="module")
def workers(llama):
    flags = "--model", llama, "--name", "m", "--router", "--public-metrics", "-o", "max_num_seqs:1"
    with contextlib.ExitStack() as stack, ThreadPoolExecutor() as pool:
        servers = [
            run_http(*flags, *engine_args(engine, **args), engine=engine, token="")
            for engine, args in ARGS.items()
        ]
        yield dict(zip(ARGS, pool.map(stack.enter_context, servers), strict=True))


def test_smg_sends_each_prompt_to_the_worker_that_was_warmed_with_it(workers, llama):
    servers, draw = list(workers.values()), random.Random(0)
    tokenizer = Tokenizer.from_file(f"{llama}/tokenizer.json")
    words = [word[1:] for word in sorted(tokenizer.get_vocab()) if word[0] == "Ġ"][1000:5000]

    def warm_one(server):
        text = " ".join(draw.choices(words, k=260))
        warm(server, token_ids := tokenizer.encode(text).ids)
        with contextlib.closing(CacheWatcher(server)) as watcher:
            watcher.read_until(lambda: watcher.holds(token_ids[:256]))
        return text

    def route(text):
        before = [server.call("GetMetrics").tokens_generated for server in servers]
        post(gateway, "/v1/completions", model="m", prompt=text, max_tokens=1)
        after = [server.call("GetMetrics").tokens_generated for server in servers]
        return next(
            each
            for each, *counts in zip(servers, before, after, strict=True)
            if counts[0] != counts[1]
        )

    homes = draw.sample(servers * 4, 12)
    early = [warm_one(server) for server in homes[:6]]  # smg is a late subscriber to these.
    args = "--policy", "cache_aware", "--tokenizer-path", llama
    with run_gateway([server.address for server in servers], *args) as gateway:
        gateway.wait_for_workers(len(servers))
        wait_until(lambda: gateway.log.count("KV event stream connected") == len(servers))
        texts = early + [warm_one(server) for server in homes[6:]]
        assert [route(text).address for text in texts] == [server.address for server in homes]


@pytest.mark.parametrize("name", ARGS)
def test_gauges_follow_the_load(workers, name):
    check_gauges_follow_the_load(workers[name])


@pytest.mark.parametrize("name", ARGS)
def test_events_follow_the_cache(workers, name):
    draw = random.Random(1)
    check_events_follow_the_cache(workers[name], lambda: draw.choices(range(10, 40000), k=400))
