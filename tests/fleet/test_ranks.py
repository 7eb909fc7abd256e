"""One model on two ranks, of one node or of two, against the embedded engine.

A launch takes most of the time, so each layout's tests share one, and they run in order.
"""

import contextlib
import json
import os
import re
import signal
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from enginebay.services.localai.client import BackendError, spawned
from tests.fleet.support import engine_args
from tests.harness import ROOT, RUN_SH, Code, raw, refused, run_server, wait_until_gone

SHARED_MEMORY = Path("/dev/shm")
MEETING = {
    "vllm": {"nnodes": 2, "master_addr": "127.0.0.1", "master_port": 5000},
    "sglang": {"nnodes": 2, "dist_init_addr": "127.0.0.1:5000"},
}
LAYOUTS = {
    f"{engine}-{kind}-{place}": (engine, {f"{kind}_parallel_size": 2}, num_nodes)
    for engine, kind, place, num_nodes in [
        *((e, k, "local", 1) for e in MEETING for k in ("tensor", "pipeline", "data")),
        ("vllm", "tensor", "nodes", 2),
        ("vllm", "data", "nodes", 2),
        ("sglang", "tensor", "nodes", 2),
    ]
}
RANK_TITLE = re.compile(r"VLLM::(Worker|EngineCore_DP)|sglang::scheduler")
NUM_SLOTS = 4
END_TOKEN = 2

# The last prompts span several of vLLM's blocks.
PROMPTS = [f"{n}: " + "The ranks must agree. " * n for n in (1, 2, 9, 40, 70)]
FAVOURED = json.dumps(dict.fromkeys(range(1000, 1004), 12))
"""A random model never repeats itself otherwise, and penalties would have nothing to do."""
GREEDY = {
    "plain": {},
    "bias": {"LogitBias": FAVOURED},
    "frequency": {"LogitBias": FAVOURED, "FrequencyPenalty": 2},
    "presence": {"LogitBias": FAVOURED, "PresencePenalty": 2},
    "repetition": {"LogitBias": FAVOURED, "Penalty": 1.8},
    "grammar": {"Grammar": 'root ::= "<" [a-f]{8} ">"'},
    "ignore_eos": {"LogitBias": json.dumps({END_TOKEN: 100}), "IgnoreEOS": True},
}
ENDLESS = raw("Go on", Tokens=2000, IgnoreEOS=True)


def greedy(server, case):
    """All at once, so that they share batches and reach every replica."""
    requests = [raw(prompt, Tokens=12, **GREEDY[case]) for prompt in PROMPTS]
    with ThreadPoolExecutor() as pool:
        return [(answer.message, answer.tokens) for answer in pool.map(server.predict, requests)]


@pytest.fixture(scope="module")
def expected(llama):
    with run_server("--model", llama, engine="transformers") as server:
        answers = {case: greedy(server, case) for case in GREEDY}
    assert len(set(map(tuple, answers.values()))) == len(GREEDY), "a setting has no effect"
    return answers


def run_node(llama, engine, **args):
    args = engine_args(engine, max_num_seqs=NUM_SLOTS, **args)
    return run_server("--model", llama, *args, engine=engine)


@pytest.fixture(scope="class", params=LAYOUTS)
def nodes(request, llama):
    engine, sizes, num_nodes = LAYOUTS[request.param]
    places = [MEETING[engine] | {"node_rank": n} for n in (0, 1)] if num_nodes > 1 else [{}]
    launches = [run_node(llama, engine, **sizes, **place) for place in places]
    before = set(SHARED_MEMORY.iterdir())
    with contextlib.ExitStack() as stack, ThreadPoolExecutor() as pool:
        servers = list(pool.map(stack.enter_context, launches))
        for server in servers:
            server.shared_before = before
        yield servers


def find_ranks(nodes):
    processes = [process for node in nodes for process in node.descendants()]
    ranks = [process for process in processes if RANK_TITLE.match(" ".join(process.cmdline()))]
    # A replica of vLLM may keep its model in a worker below it.
    return [rank for rank in ranks if not set(rank.children()) & set(ranks)]


class TestLayout:
    def test_there_are_two_ranks(self, nodes):
        assert [len(find_ranks([node])) for node in nodes] in ([2], [1, 1])
        for node in nodes[1:]:
            assert "node 1 of 2 is ready" in node.log
            with refused(Code.INVALID_ARGUMENT, "send requests to node 0"):
                node.predict(raw("Hi"))

    def test_greedy_text_is_that_of_one_process(self, nodes, expected):
        assert {case: greedy(nodes[0], case) for case in GREEDY} == expected

    def test_a_seed_repeats_its_text(self, nodes):
        requests = [raw("Hi", Tokens=8, Temperature=1, Seed=seed) for seed in (1, 1, 1, 2)]
        with ThreadPoolExecutor() as pool:
            *same, other = (answer.message for answer in pool.map(nodes[0].predict, requests))
        assert len(set(same)) == 1
        assert other not in same

    def test_a_cancel_frees_its_slot(self, nodes):
        """Otherwise the slots would fill, and stay full until the first request had ended."""
        first = nodes[0].call("PredictStream", ENDLESS)
        next(first)
        with ThreadPoolExecutor() as pool:
            whole = pool.submit(list, first)
            for _ in range(2 * NUM_SLOTS + 1):
                stream = nodes[0].call("PredictStream", ENDLESS)
                next(stream)
                stream.cancel()
            assert not whole.done()
            first.cancel()

    def test_a_killed_rank_gives_an_error_and_a_restart(self, nodes, expected):
        ranks = find_ranks(nodes)
        stream = nodes[0].call("PredictStream", ENDLESS, timeout=120)
        next(stream)
        ranks[-1].kill()
        with refused(Code.UNAVAILABLE, "the engine died"):
            list(stream)
        assert greedy(nodes[0], "frequency") == expected["frequency"]
        wait_until_gone(ranks)
        assert [node.log.count("is being restarted") for node in nodes] == [1] * len(nodes)

    def test_a_stop_leaves_nothing(self, nodes):
        """A second node gets no time to tidy up."""
        processes = [process for node in nodes for process in node.descendants()]
        for node, number in zip(nodes, (signal.SIGTERM, signal.SIGKILL), strict=False):
            node.process.send_signal(number)
        assert nodes[0].process.wait(30) == 0
        wait_until_gone(processes)
        assert set(SHARED_MEMORY.iterdir()) == nodes[0].shared_before


def test_a_plain_sglang_node_fails_the_load(llama):
    environment = ROOT / ".venvs" / "sglang"
    script = 'set -a; . "$0/enginebay.env"; exec "$0/bin/python" -m sglang.launch_server "$@"'
    flags = f"""--model-path {llama} --tp-size 2 --nnodes 2 --node-rank 1 --dist-init-addr
        127.0.0.1:5000 --host 127.0.0.1 --device cpu --attention-backend torch_native --dtype
        float32 --max-total-tokens 4096 --mem-fraction-static 0.8"""
    args = {"tensor_parallel_size": 2, "max_total_tokens": 4096, **MEETING["sglang"]}
    with (
        spawned(["bash", "-c", script, str(environment), *flags.split()]) as plain,
        run_server(engine="sglang") as server,
    ):
        with pytest.raises(BackendError, match="node 1 joined without Enginebay"):
            server.load_model(llama, args)
        os.killpg(plain.pid, signal.SIGKILL)  # It ignores SIGTERM.


def test_vllms_own_command_adds_a_replica(llama, expected):
    """As `local-ai p2p-worker vllm` starts it."""
    flags = """--headless --data-parallel-size 2 --data-parallel-size-local 1
        --data-parallel-start-rank 1 --data-parallel-address 127.0.0.1 --data-parallel-rpc-port 5000
        --dtype float32 --enforce-eager --kv-cache-memory-bytes 67108864"""
    args = {"data_parallel_size": 2, "data_parallel_size_local": 1}
    args |= {"data_parallel_address": "127.0.0.1", "data_parallel_rpc_port": 5000}
    with (
        spawned([RUN_SH, "--engine", "vllm", "serve", llama, *flags.split()]),
        run_node(llama, "vllm", **args) as server,
    ):
        assert {case: greedy(server, case) for case in GREEDY} == expected
