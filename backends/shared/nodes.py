"""Makes the nodes of one model start and end together. The engine itself joins their ranks.

Left alone, an engine waits for ever on a node that is gone, and takes any rank that calls, even
one that samples without Enginebay's arguments and patches. So each later node holds a connection
to the first. When one closes, both of its ends exit, and their supervisors start them again.
"""

import asyncio
import logging
import socket
import threading
import time
from collections.abc import AsyncGenerator, Awaitable, Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from importlib import metadata
from typing import Any, NoReturn
from urllib.parse import urlsplit

import msgspec
import psutil
from msgspec.structs import replace

from ...common.config.options import convert
from ...common.config.schema import ModelConfig
from ...common.engine import Engine, EngineInfo, GenerateRequest, PoolRequest, Step
from ...common.engine.tensor import Tensor
from ...common.errors import LoadError, Unsupported
from .exits import exit_because, is_alive
from .versions import installed_version

log = logging.getLogger(__name__)

PORT_OFFSET = 100
"""From the rendezvous. The engines take the ports next to it."""
VLLM_MASTER = {"master_addr": "127.0.0.1", "master_port": 29501}
VLLM_OWN_FRONTS = ("data_parallel_external_lb", "data_parallel_hybrid_lb")
"""With these every node serves requests."""
POLL_SECONDS = 0.5
GREETING_SECONDS = 5.0
MAX_LINE_BYTES = 1 << 16


@dataclass(frozen=True, slots=True)
class Node:
    rank: int
    count: int
    host: str
    port: int


class Greeting(msgspec.Struct, frozen=True):
    rank: int
    setup: str


def read_node(config: ModelConfig) -> Node | None:
    """This machine's place among the model's, or None if the model needs no other."""
    args = VLLM_MASTER | {k: v for k, v in config.engine_args.items() if v is not None}
    if config.checkpoint.task == "encode_images" or any(map(args.get, VLLM_OWN_FRONTS)):
        return None
    count = convert("nnodes", args.get("nnodes", 1), int)
    rank = convert("node_rank", args.get("node_rank", 0), int)
    if not 0 <= rank < count:
        raise LoadError(f"node_rank is {rank} and nnodes is {count}; count the nodes from 0")
    if count == 1:
        return None
    if config.engine == "vllm":
        host, port = str(args["master_addr"]), convert("master_port", args["master_port"], int)
    else:
        host, port = _split(args.get("dist_init_addr"))
    if not 0 < port < (limit := 65536 - PORT_OFFSET):
        raise LoadError(f"the nodes cannot meet at port {port}; choose one below {limit}")
    return Node(rank, count, host, port + PORT_OFFSET)


def _split(address: Any) -> tuple[str, int]:
    with suppress(ValueError):
        url = urlsplit(f"//{address}")
        if url.hostname and url.port:
            return url.hostname, url.port
    raise LoadError(f"nnodes needs dist_init_addr, the first node's HOST:PORT, not {address!r}")


async def lead(
    config: ModelConfig, node: Node, start_engine: Callable[[ModelConfig], Awaitable[Engine]]
) -> Engine:
    """Start the engine on the first node."""
    try:
        family, *_, address = socket.getaddrinfo(node.host, node.port, type=socket.SOCK_STREAM)[0]
        listener = socket.create_server(address, family=family)
    except OSError as error:
        raise LoadError(
            f"node 0 cannot listen for the others on {node.host}:{node.port} ({error}); give an "
            "address of this machine, or another port, or set node_rank"
        ) from None
    others: dict[int, socket.socket] = {}
    _in_thread(_admit, config, node, listener, others)
    engine = await start_engine(config)
    if len(others) < node.count - 1:  # Ours call before they start their ranks.
        raise LoadError(
            f"{_missing(node, others)} joined without Enginebay, and would give wrong text; "
            "start every node with this node's command and its own node_rank"
        )
    for connection in others.values():
        connection.sendall(msgspec.json.encode(engine.info) + b"\n")
    return engine


def _admit(
    config: ModelConfig, node: Node, listener: socket.socket, others: dict[int, socket.socket]
) -> None:
    deadline, setup = time.monotonic() + config.options.stall_timeout, _setup(config, node)
    log.info("waiting for %s on %s:%d", _missing(node, others), node.host, node.port)
    listener.settimeout(POLL_SECONDS)
    while len(others) < node.count - 1:
        if time.monotonic() > deadline:
            _give_up(config, _missing(node, others))
        try:
            connection, _ = listener.accept()
            connection.settimeout(GREETING_SECONDS)
            greeting = msgspec.json.decode(_read_line(connection), type=Greeting)
        except (OSError, msgspec.DecodeError):
            continue  # Nobody, or a probe.
        if greeting.setup != setup:
            cause = f"node {greeting.rank} has {greeting.setup}, and node 0 has {setup}"
            exit_because(config.scratch_dir, f"{cause}; make them the same")
        if greeting.rank in others:
            cause = f"two nodes have node_rank {greeting.rank}; give each its own"
            exit_because(config.scratch_dir, cause)
        others[greeting.rank] = _kept_alive(connection)
        _in_thread(_exit_when_closed, config, connection, greeting.rank)
    with listener:
        listener.shutdown(socket.SHUT_RDWR)  # A forked rank may hold it too.


async def follow(
    config: ModelConfig, node: Node, start_ranks: Callable[[ModelConfig], list[int]]
) -> Engine:
    """Start a later node's ranks, and return once the whole model is loaded."""
    connection = _call_first(config, node)
    connection.sendall(msgspec.json.encode(Greeting(node.rank, _setup(config, node))) + b"\n")
    loop = asyncio.get_running_loop()
    loaded: asyncio.Future[bytes] = loop.create_future()

    def listen() -> None:
        with suppress(OSError):
            if line := _read_line(connection):
                loop.call_soon_threadsafe(loaded.set_result, line)
        _exit_when_closed(config, connection, 0)

    _in_thread(listen)
    _in_thread(_exit_with_first, config, [psutil.Process(pid) for pid in start_ranks(config)])
    info = msgspec.json.decode(await loaded, type=EngineInfo)
    log.info("node %d of %d is ready; node 0 takes the requests", node.rank, node.count)
    return Follower(node, replace(info, memory={}))


class Follower(Engine):
    """A later node, whose ranks take their work from the first."""

    def __init__(self, node: Node, info: EngineInfo) -> None:
        self.info = info
        self._refusal = f"this is node {node.rank} of the model; send requests to node 0"

    def generate(self, request: GenerateRequest) -> AsyncGenerator[Step, None]:
        raise Unsupported(self._refusal)

    async def pool(self, request: PoolRequest) -> Tensor:
        raise Unsupported(self._refusal)


def _call_first(config: ModelConfig, node: Node) -> socket.socket:
    deadline = time.monotonic() + config.options.stall_timeout
    log.info("waiting for node 0 on %s:%d", node.host, node.port)
    while True:
        with suppress(OSError):
            return _kept_alive(socket.create_connection((node.host, node.port), GREETING_SECONDS))
        if time.monotonic() > deadline:
            _give_up(config, "node 0")
        time.sleep(POLL_SECONDS)


def _kept_alive(connection: socket.socket) -> socket.socket:
    """The kernel ends it 30 s after a machine falls silent, however busy the processes are."""
    connection.settimeout(None)
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for option in (socket.TCP_KEEPIDLE, socket.TCP_KEEPINTVL, socket.TCP_KEEPCNT):
        connection.setsockopt(socket.IPPROTO_TCP, option, 5)
    return connection


def _read_line(connection: socket.socket) -> bytes:
    with connection.makefile("rb") as file:
        return file.readline(MAX_LINE_BYTES)


def _exit_when_closed(config: ModelConfig, connection: socket.socket, rank: int) -> NoReturn:
    with suppress(OSError):
        connection.recv(1)
    exit_because(config.scratch_dir, f"node {rank} has stopped; its log has the cause")


def _exit_with_first(config: ModelConfig, ranks: Sequence[psutil.Process]) -> NoReturn:
    while all(map(is_alive, ranks)):
        time.sleep(POLL_SECONDS)
    exit_because(config.scratch_dir, "a rank on this node has exited")


def _give_up(config: ModelConfig, who: str) -> NoReturn:
    exit_because(
        config.scratch_dir,
        f"{who} did not join within {config.options.stall_timeout:g} s; start every node with "
        "this node's command and its own node_rank, or raise stall_timeout",
    )


def _missing(node: Node, others: dict[int, socket.socket]) -> str:
    return ", ".join(f"node {rank}" for rank in range(1, node.count) if rank not in others)


def _setup(config: ModelConfig, node: Node) -> str:
    engine = f"{config.engine} {installed_version(config.engine)}"
    return f"Enginebay {metadata.version('enginebay')}, {engine} and nnodes {node.count}"


def _in_thread(function: Callable[..., None], *args: Any) -> None:
    """A load blocks the event loop."""
    threading.Thread(target=function, args=args, daemon=True).start()
