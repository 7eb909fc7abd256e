"""How nodes meet, with no engine: tests/fleet runs the real ones."""

import json
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from enginebay.backends.shared.exits import LAST_WORDS
from enginebay.backends.shared.nodes import PORT_OFFSET, Node, read_node
from enginebay.common.config.resolve import resolve
from enginebay.common.config.schema import ModelSpec
from enginebay.common.errors import LoadError
from enginebay.services.localai.client import free_address
from tests.checkpoints import SMOLLM, fetch
from tests.harness import wait_until

# The first node's engine is ready at a line of input, and a later node's one rank is itself.
NODE = """
import asyncio, json, os, sys, types
from msgspec.structs import replace
from enginebay.backends.shared import nodes
from enginebay.common.config.resolve import resolve
from enginebay.common.config.schema import ModelSpec
from enginebay.common.engine import EngineInfo

async def start_engine(config):
    print("loading", flush=True)
    input()
    sizes = dict(context_length=7, vocab_size=1, hidden_size=1)
    info = EngineInfo(version="", features=frozenset(), device="", dtype="", **sizes)
    return types.SimpleNamespace(info=info)

async def main(model, args, folder):
    spec = ModelSpec(model=model, engine_args=json.loads(args))
    config = replace(resolve(spec, "vllm", weights=False), scratch_dir=folder)
    if (node := nodes.read_node(config)).rank:
        engine = await nodes.follow(config, node, lambda _: [os.getpid()])
    else:
        engine = await nodes.lead(config, node, start_engine)
    print(engine.info.context_length, flush=True)
    await asyncio.Future()

asyncio.run(main(*sys.argv[1:]))
"""


def configure(engine, **args):
    spec = ModelSpec(model=fetch(SMOLLM, weights=False), engine_args=args)
    return resolve(spec, engine, weights=False)


@pytest.fixture
def port():
    return int(free_address().rpartition(":")[2])


@pytest.fixture
def start(tmp_path_factory, port):
    def start(rank, **args):
        args = {"nnodes": 2, "node_rank": rank, "master_port": port - PORT_OFFSET} | args
        argv = [fetch(SMOLLM, weights=False), json.dumps(args), tmp_path_factory.mktemp("node")]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "bufsize": 1}
        started.append(subprocess.Popen([sys.executable, "-c", NODE, *argv], **pipes))
        return started[-1]

    started = []
    yield start
    for process in started:
        process.kill()
        process.communicate()


def last_words(process):
    assert process.wait(60) == 1
    return Path(process.args[-1], LAST_WORDS).read_text()


def is_refused(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) != 0


def test_each_engine_names_the_first_node_its_own_way():
    assert read_node(configure("vllm")) is None
    assert read_node(configure("vllm", nnodes="2")) == Node(0, 2, "127.0.0.1", 29601)
    assert read_node(configure("vllm", nnodes=2, data_parallel_external_lb=True)) is None
    sglang = configure("sglang", nnodes=3, node_rank=2, dist_init_addr="[::1]:5000")
    assert read_node(sglang) == Node(2, 3, "::1", 5100)


@pytest.mark.parametrize(
    ("args", "words"),
    [
        ({"node_rank": 1}, "node_rank is 1 and nnodes is 1"),
        ({"nnodes": "two"}, "nnodes cannot be 'two'"),
        ({"nnodes": 2}, "needs dist_init_addr"),
        ({"nnodes": 2, "dist_init_addr": "localhost:x"}, "HOST:PORT"),
        ({"nnodes": 2, "dist_init_addr": "localhost:65500"}, "choose one below"),
    ],
)
def test_a_bad_place_is_named(args, words):
    with pytest.raises(LoadError, match=words):
        read_node(configure("sglang", **args))


@pytest.mark.parametrize("killed", [0, 1])
def test_nodes_are_ready_together_and_end_together(start, port, killed):
    first = start(0)
    assert first.stdout.readline() == "loading\n"
    assert not is_refused(port)  # A probe is no node, and its end stops nothing.
    nodes = [first, start(1)]
    wait_until(lambda: is_refused(port))  # Once all have joined, the port is closed.
    first.stdin.write("\n")
    assert [node.stdout.readline() for node in nodes] == ["7\n", "7\n"]
    nodes.pop(killed).kill()
    assert f"node {killed} has stopped" in last_words(nodes[0])


@pytest.mark.parametrize("rank", [0, 1])
def test_a_node_does_not_wait_for_ever(start, rank):
    assert f"node {1 - rank} did not join within 0.1 s" in last_words(
        start(rank, stall_timeout=0.1)
    )


def test_nodes_that_differ_are_refused(start):
    first, _ = start(0), start(1, nnodes=3)
    assert "nnodes 3, and node 0 has" in last_words(first)


def test_two_nodes_cannot_have_one_rank(start):
    first, *_ = (start(rank, nnodes=3) for rank in (0, 1, 1))
    assert "two nodes have node_rank 1" in last_words(first)
