"""Reads the KV cache events that vLLM and SGLang publish, in one format, over ZeroMQ."""

from collections.abc import Iterator
from itertools import takewhile
from typing import Any

import zmq
from msgspec import Struct, msgpack

from ...common.config.schema import ModelConfig
from ...common.engine.reports import BlocksRemoved, BlocksStored, CacheCleared, CacheEvent


class WireEvent(Struct):
    type: str
    block_hashes: list[Any] = []
    parent_block_hash: Any = None
    token_ids: list[int | tuple[int, int]] = []
    """With EAGLE, SGLang pairs each token with the next."""
    block_size: int = 0
    medium: str | None = None
    group_idx: int | None = None
    """vLLM caches each kind of layer apart, under the same hashes."""
    lora_name: str | None = None
    cache_salt: str | None = None
    extra_keys: list[list[Any] | None] | None = None


class WireBatch(Struct, array_like=True):
    time: float
    events: list[WireEvent]


def endpoint_for(config: ModelConfig) -> str | None:
    """Where the engine must publish. None if nobody asked, or the user has another reader."""
    if not config.reporting.cache_events or config.engine_args.get("kv_events_config"):
        return None
    # The folder is private, unlike a port. vLLM numbers its ranks' sockets only given this word.
    return f"ipc://{config.scratch_dir}/inproc-kv"


class CacheEventReader:
    def __init__(self, endpoint: str, num_ranks: int, adapter: str | None) -> None:
        self._adapter = adapter
        self._socket = zmq.Context.instance().socket(zmq.SUB)
        self._socket.rcvhwm = 0  # A dropped removal would stay wrong for good.
        self._socket.subscribe(b"")
        for rank in range(num_ranks):
            self._socket.connect(f"{endpoint}_dp{rank}" if rank else endpoint)

    def take(self) -> list[CacheEvent]:
        events: list[CacheEvent] = []
        while self._socket.poll(0):
            for event in msgpack.decode(self._socket.recv_multipart()[-1], type=WireBatch).events:
                if event.medium in (None, "GPU"):  # Their name for the first tier, on any device.
                    events += self._translate(event)
        return events

    def _translate(self, event: WireEvent) -> Iterator[CacheEvent]:
        hashes = [hash((event.group_idx, each)) for each in event.block_hashes]
        if event.type == "AllBlocksCleared":
            yield CacheCleared()
        elif event.type == "BlockRemoved":
            yield BlocksRemoved(hashes)
        elif event.type == "BlockStored" and (count := self._count_plain(event)):
            parent = event.parent_block_hash
            tokens = event.token_ids[: count * event.block_size]
            yield BlocksStored(
                None if parent is None else hash((event.group_idx, parent)),
                hashes[:count],
                [token if isinstance(token, int) else token[0] for token in tokens],
            )

    def _count_plain(self, event: WireEvent) -> int:
        """How many leading blocks their tokens alone would find."""
        count = len(event.block_hashes)
        has_gaps = len(event.token_ids) != count * event.block_size  # As sliding layers leave.
        if has_gaps or event.cache_salt or event.lora_name != self._adapter:
            return 0
        keys = event.extra_keys or [None] * count
        return len(list(takewhile(lambda each: each in (None, [self._adapter]), keys)))
