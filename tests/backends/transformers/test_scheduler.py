"""The scheduler and the block pool against a stand-in for the model that checks every slot."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from enginebay.backends.transformers.batch.sequence import Sequence
from enginebay.backends.transformers.schedule.blocks import BlockPool
from enginebay.backends.transformers.schedule.memory import CacheManager
from enginebay.backends.transformers.schedule.scheduler import Scheduler, StepLimits
from enginebay.common.engine import Sampling

BLOCK = 2


def make_scheduler(num_blocks=1000, max_idle=1000, max_tokens=8, max_logit_rows=100):
    limits = StepLimits(max_num_seqs=4, max_tokens=max_tokens, max_logit_rows=max_logit_rows)
    return Scheduler(CacheManager(BLOCK, BlockPool(num_blocks, max_idle)), limits)


def step(scheduler, slots):
    """Each slot holds the prefix that it was computed from, so a wrong reuse shows."""
    chunks = scheduler.schedule()
    assert 0 < sum(map(len, chunks)) <= scheduler.limits.max_tokens
    for chunk in chunks:
        sequence = chunk.sequence
        for position in range(chunk.end):
            slot = (sequence.blocks[position // BLOCK], position % BLOCK)
            if position >= chunk.start:
                slots[slot] = (sequence.adapter, sequence.token_ids[: position + 1])
            assert slots[slot] == (sequence.adapter, sequence.token_ids[: position + 1])
        sequence.num_computed = chunk.end
        scheduler.memory.commit(chunk)
        if chunk.end == len(sequence.token_ids):
            sequence.token_ids.append(sum(sequence.token_ids) % 2)
            if sequence.num_output_tokens == sequence.max_tokens:
                scheduler.remove(sequence)
    return chunks


arrivals = st.tuples(
    st.lists(st.integers(0, 1), min_size=1, max_size=12),
    st.integers(1, 8),
    st.sampled_from([None, "a"]),
)


@settings(derandomize=True, max_examples=150, deadline=None)
@given(st.lists(arrivals | st.sampled_from(["step", "cancel"]), max_size=40), st.integers(0, 10))
def test_every_sequence_finishes_on_its_own_keys(events, max_idle):
    scheduler, slots, alive = make_scheduler(10, max_idle), {}, []
    for event in events:
        if event == "cancel" and alive:
            scheduler.remove(alive.pop(len(alive) // 2))
        elif event == "step" and scheduler.has_work:
            step(scheduler, slots)
        elif isinstance(event, tuple):
            alive.append(Sequence(list(event[0]), max_tokens=event[1], adapter=event[2]))
            scheduler.add(alive[-1])
    while scheduler.has_work:
        step(scheduler, slots)
    assert all(sequence.num_output_tokens == sequence.max_tokens for sequence in alive)
    assert scheduler.memory.full.num_available == 10


def test_short_prompts_overtake_a_long_one_but_do_not_starve_it():
    scheduler, slots = make_scheduler(max_idle=0), {}
    long = Sequence([0] * 80, max_tokens=1)
    scheduler.add(long)
    owners = []
    for _ in range(20):
        scheduler.add(Sequence([1] * 8, max_tokens=1))
        owners.append(step(scheduler, slots)[0].sequence)
    assert owners[0] is not long
    assert long.num_output_tokens == 1


def test_scoring_a_prompt_takes_few_rows_of_logits_at_once():
    scheduler = make_scheduler(max_tokens=64, max_logit_rows=5)
    scheduler.add(Sequence([0] * 50, Sampling(prompt_logprobs=0), max_tokens=1))
    assert [chunk.num_outputs for chunk in scheduler.schedule()] == [6]


def test_old_prefixes_are_evicted_before_fresh_memory_is_touched():
    scheduler, slots = make_scheduler(max_idle=8), {}
    for index in range(50):
        scheduler.add(Sequence([index] * 8, max_tokens=1))
        step(scheduler, slots)
    assert scheduler.memory.full.num_touched <= 12


@pytest.mark.parametrize("num_blocks", [1000, 24])
def test_a_request_with_many_sequences_gives_way_to_others(num_blocks):
    """It holds every place, or with few blocks all the memory."""
    scheduler, slots = make_scheduler(num_blocks, max_idle=0), {}
    many = [Sequence([0] * 4, max_tokens=30, group=1) for _ in range(12)]
    for sequence in many:
        scheduler.add(sequence)
    for _ in range(7):
        step(scheduler, slots)
    pair = [Sequence([1] * 6, max_tokens=3, group=2) for _ in range(2)]
    for sequence in (lone := Sequence([1] * 6, max_tokens=3), *pair):
        scheduler.add(sequence)
    for _ in range(12):
        step(scheduler, slots)
    assert [sequence.num_output_tokens for sequence in (lone, *pair)] == [3, 3, 3]
    while scheduler.has_work:
        step(scheduler, slots)
    assert all(sequence.num_output_tokens == 30 for sequence in many)
