import asyncio
import random
from collections import Counter

import pytest

from enginebay.backends.process import mirror
from enginebay.backends.process.mirror import BLOCK_SIZE, CacheMirror
from enginebay.common.engine.reports import BlocksRemoved, BlocksStored, CacheCleared


class Subscriber:
    """Rebuilds the cached prefixes, and fails on an event that a router could not apply."""

    def __init__(self, cache):
        self.batches = cache.follow()
        self.prefixes, self.num_clearings = {}, 0
        self._next = None

    async def catch_up(self):
        while True:
            self._next = self._next or asyncio.ensure_future(anext(self.batches))
            await asyncio.sleep(0)
            if not self._next.done():
                return set(self.prefixes.values())
            events, self._next = self._next.result(), None
            for event in events:
                self._apply(event)

    def _apply(self, event):
        match event:
            case CacheCleared():
                self.prefixes, self.num_clearings = {}, self.num_clearings + 1
            case BlocksRemoved(hashes):
                for each in hashes:
                    del self.prefixes[each]
            case BlocksStored(parent, hashes, token_ids):
                before = () if parent is None else self.prefixes[parent]
                assert len(token_ids) == len(hashes) * BLOCK_SIZE
                for count, each in enumerate(hashes, 1):
                    assert each not in self.prefixes and 0 <= each < 2**63
                    self.prefixes[each] = (*before, *token_ids[: count * BLOCK_SIZE])


def prefixes_of(tokens, size):
    return [tuple(tokens[:end]) for end in range(size, len(tokens) + 1, size)]


def stored(tokens, size, first=0):
    hashes = list(map(hash, prefixes_of(tokens, size)))
    parent = hashes[first - 1] if first else None
    return BlocksStored(parent, hashes[first:], list(tokens[first * size : len(hashes) * size]))


def removed(tokens, size):
    return BlocksRemoved([hash(prefix) for prefix in prefixes_of(tokens, size)])


@pytest.mark.parametrize("size", [1, 5, 16, 24, 128])
async def test_any_block_size_is_cut_again_for_prompt_late_and_slow_subscribers(size, monkeypatch):
    monkeypatch.setattr(mirror, "MAX_BACKLOG", 40)
    monkeypatch.setattr(mirror, "MAX_BATCH", 7)
    draw, cache, held = random.Random(size), CacheMirror(), Counter()
    prompt, slow = Subscriber(cache), Subscriber(cache)
    await slow.catch_up()
    for step in range(1, 121):
        if held and draw.random() < 0.45:
            tokens = draw.choice(sorted(held))
            held -= {tokens: 1}
            cache.apply([removed(tokens, size)])
        else:
            start = draw.choice([(), *sorted(held)])[: draw.randrange(200)]
            tokens = (*start, *draw.choices(range(3), k=size + draw.randrange(100)))
            tokens = tokens[: len(tokens) // size * size]
            held[tokens] += 1
            cache.apply([stored(tokens, size)])
        expected = {prefix for each in held for prefix in prefixes_of(each, BLOCK_SIZE)}
        assert await prompt.catch_up() == expected
        if step % 40 == 0:
            assert await slow.catch_up() == await Subscriber(cache).catch_up() == expected
    assert (prompt.num_clearings, slow.num_clearings) == (1, 4)


async def test_a_run_continues_its_parent_and_one_without_a_known_parent_is_left_out():
    cache, tokens = CacheMirror(), list(range(60))
    cache.apply(
        [stored(tokens[:20], 10), stored(tokens, 10, first=2), stored([7] * 60, 10, first=1)]
    )
    assert await Subscriber(cache).catch_up() == set(prefixes_of(tokens, BLOCK_SIZE))


async def test_a_clearing_and_the_engines_end_reach_a_subscriber():
    cache = CacheMirror()
    subscriber = Subscriber(cache)
    cache.apply([stored([1] * 16, 16)])
    assert await subscriber.catch_up() == {(1,) * 16}
    cache.apply([CacheCleared(), stored([2] * 16, 16)])
    assert await subscriber.catch_up() == {(2,) * 16}
    cache.close()
    with pytest.raises(StopAsyncIteration):
        await subscriber.catch_up()
    assert not subscriber.prefixes
