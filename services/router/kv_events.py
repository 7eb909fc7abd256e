"""Writes the changes of the prefix cache as `SubscribeKvEvents` streams them."""

import time

from smg_grpc_proto.generated import common_pb2 as pb

from ...backends.process.mirror import BLOCK_SIZE
from ...common.engine.reports import BlocksRemoved, BlocksStored, CacheCleared, CacheEvent
from ...common.errors import EnginebayError


class NoEvents(EnginebayError):
    grpc_status = "UNIMPLEMENTED"  # On any other, smg would ask again for ever.


def write_batch(number: int, events: list[CacheEvent]) -> pb.KvEventBatch:
    return pb.KvEventBatch(
        sequence_number=number, timestamp=time.time(), events=map(_write_event, events)
    )


def _write_event(event: CacheEvent) -> pb.KvCacheEvent:
    match event:
        case BlocksStored(parent, hashes, ids):
            blocks = [
                pb.KvBlock(
                    block_hash=hash, token_ids=ids[at : at + BLOCK_SIZE], block_size=BLOCK_SIZE
                )
                for hash, at in zip(hashes, range(0, len(ids), BLOCK_SIZE), strict=True)
            ]
            return pb.KvCacheEvent(
                stored=pb.KvBlocksStored(parent_block_hash=parent, blocks=blocks)
            )
        case BlocksRemoved(hashes):
            return pb.KvCacheEvent(removed=pb.KvBlocksRemoved(block_hashes=hashes))
        case CacheCleared():
            return pb.KvCacheEvent(cleared=pb.KvCacheCleared())
