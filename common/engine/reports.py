"""What an engine tells of its load and its prefix cache, for the routers in front of it."""

from msgspec import Struct


class Usage(Struct, frozen=True, array_like=True):
    num_running: int
    """The sequences in its batch. Any other that is open is waiting."""
    num_blocks: int
    block_size: int
    cache_share: float
    """The part of the KV cache that sequences hold, from 0 to 1. Idle prefixes do not count."""


class BlocksStored(Struct, frozen=True, array_like=True, tag=True):
    """A run of equal blocks entered the prefix cache. Hashes are the engine's own names for them.

    An engine reports only blocks that token ids alone would find: none that depend on media, on
    input embeddings, or on an adapter other than the model's default.
    """

    parent: int | None
    hashes: list[int]
    token_ids: list[int]


class BlocksRemoved(Struct, frozen=True, array_like=True, tag=True):
    hashes: list[int]


class CacheCleared(Struct, frozen=True, array_like=True, tag=True):
    pass


CacheEvent = BlocksStored | BlocksRemoved | CacheCleared
