import tempfile

import pytest
import zmq
from msgspec import msgpack

from enginebay.backends.shared.cache_events import CacheEventReader
from enginebay.common.engine.reports import BlocksRemoved, CacheCleared
from tests.harness import wait_until

STORED = {"type": "BlockStored", "block_hashes": [2**64 - 1, 5], "block_size": 2}
STORED |= {"token_ids": [1, 2, 3, 4], "medium": "GPU"}
CLEARED = {"type": "AllBlocksCleared"}


def relay(*events, adapter=None):
    """What the reader makes of a batch from the second of two ranks."""
    with tempfile.TemporaryDirectory() as folder, zmq.Context.instance().socket(zmq.XPUB) as rank:
        rank.bind(f"ipc://{folder}/kv_dp1")
        reader = CacheEventReader(f"ipc://{folder}/kv", 2, adapter)
        rank.recv()  # The subscription.
        rank.send_multipart([b"", bytes(8), msgpack.encode([0.0, [CLEARED, *events], 1])])
        first, *rest = wait_until(reader.take)
    assert first == CacheCleared()
    return rest


@pytest.mark.parametrize(
    ("fields", "adapter", "token_ids"),
    [
        ({}, None, [1, 2, 3, 4]),
        ({"token_ids": [[1, 2], [2, 3], [3, 4], [4, 5]]}, None, [1, 2, 3, 4]),
        ({"extra_keys": [None, [["image", 0]]]}, None, [1, 2]),
        ({"lora_name": "a", "extra_keys": [["a"], ["a"]]}, "a", [1, 2, 3, 4]),
        ({"lora_name": "b"}, "a", []),
        ({}, "a", []),
        ({"cache_salt": "image"}, None, []),
        ({"medium": "CPU"}, None, []),
        ({"block_hashes": [5]}, None, []),
    ],
)
def test_only_blocks_that_token_ids_would_find_are_reported(fields, adapter, token_ids):
    events = relay(STORED | fields, adapter=adapter)
    assert [id for event in events for id in event.token_ids] == token_ids
    assert sum(len(event.hashes) for event in events) == len(token_ids) // 2


def test_a_removal_names_only_the_blocks_of_its_own_kind_of_layer():
    removal = {"type": "BlockRemoved", "block_hashes": [5]}
    stored, own, other = relay(STORED, removal, removal | {"group_idx": 1})
    assert own == BlocksRemoved(stored.hashes[1:])
    assert not {*other.hashes} & {*stored.hashes}
