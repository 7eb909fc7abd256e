"""Sliding windows and recurrent state, against a stand-in for the model that checks every read."""

from hypothesis import given, settings
from hypothesis import strategies as st

from enginebay.backends.transformers.batch.media import MediaInputs
from enginebay.backends.transformers.batch.sequence import Sequence
from enginebay.backends.transformers.schedule.blocks import BlockPool
from enginebay.backends.transformers.schedule.memory import CacheManager
from enginebay.backends.transformers.schedule.scheduler import Scheduler, StepLimits

BLOCK, WINDOW, STEP, NUM_SEQS = 2, 5, 6, 3
FEWEST_WINDOW_BLOCKS = 8


class Model:
    """Each slot and each state holds the prefix that it was computed from."""

    def __init__(self, num_blocks=200, num_window_blocks=0, num_states=0):
        memory = CacheManager(
            BLOCK,
            BlockPool(num_blocks, num_blocks),
            sliding=BlockPool(num_window_blocks, num_window_blocks) if num_window_blocks else None,
            window=WINDOW,
            states=BlockPool(num_states, num_states) if num_states else None,
        )
        limits = StepLimits(max_num_seqs=NUM_SEQS, max_tokens=STEP, max_logit_rows=100)
        self.scheduler, self.memory = Scheduler(memory, limits), memory
        self.slots, self.states = {}, {None: []}

    def step(self):
        chunks = self.scheduler.schedule()
        assert chunks
        for is_sliding in (False, True) if self.memory.sliding else (False,):
            self._attend(chunks, is_sliding)
        for chunk in chunks if self.memory.states else ():
            self.states[chunk.sequence.next_state] = chunk.sequence.token_ids[: chunk.end]
        for chunk in chunks:
            sequence = chunk.sequence
            if self.memory.states:
                assert self.states[sequence.state] == sequence.token_ids[: chunk.start]
            sequence.num_computed = chunk.end
            self.memory.commit(chunk)
            if chunk.end == len(sequence.token_ids):
                sequence.token_ids.append(sum(sequence.token_ids) % 2)
                if sequence.num_output_tokens == sequence.max_tokens:
                    self.scheduler.remove(sequence)
        return chunks

    def _attend(self, chunks, is_sliding):
        def slot(sequence, at):
            return is_sliding, sequence.block_table(is_sliding=is_sliding)[at // BLOCK], at % BLOCK

        for chunk in chunks:
            for at in range(chunk.start, chunk.end):
                self.slots[slot(chunk.sequence, at)] = chunk.sequence.token_ids[: at + 1]
        for chunk in chunks:
            for at in range(max(chunk.start + 1 - WINDOW, 0) if is_sliding else 0, chunk.end):
                assert self.slots[slot(chunk.sequence, at)] == chunk.sequence.token_ids[: at + 1]

    def finish(self, *sequences):
        for sequence in sequences:
            self.scheduler.add(sequence)
        chunks = []
        while self.scheduler.has_work:
            chunks += self.step()
        return chunks


arrivals = st.tuples(st.integers(0, 24), st.lists(st.integers(0, 1), min_size=1), st.integers(1, 9))


@settings(derandomize=True, max_examples=200, deadline=None)
@given(
    st.lists(arrivals | st.sampled_from(["step", "step", "cancel"]), max_size=40),
    st.sampled_from([22, 200]),
    st.sampled_from([0, FEWEST_WINDOW_BLOCKS, 30]),
    st.sampled_from([0, 2 * NUM_SEQS, 20]),
)
def test_every_sequence_finishes_on_its_own_memory(events, num_blocks, num_window, num_states):
    model, alive = Model(num_blocks, num_window, num_states), []
    for event in events:
        if event == "cancel" and alive:
            model.scheduler.remove(alive.pop(len(alive) // 2))
        elif event == "step" and model.scheduler.has_work:
            model.step()
        elif isinstance(event, tuple):
            num_shared, own, max_tokens = event
            alive.append(Sequence([0] * num_shared + own[:10], max_tokens=max_tokens))
            model.scheduler.add(alive[-1])
    model.finish()
    assert all(sequence.num_output_tokens == sequence.max_tokens for sequence in alive)
    assert all(pool.num_available == pool.num_blocks for pool in model.memory.pools)


def test_the_next_turn_starts_where_the_last_one_ended():
    model = Model(num_window_blocks=FEWEST_WINDOW_BLOCKS, num_states=6)
    model.finish(first := Sequence([*range(100)], max_tokens=41))
    model.finish(second := Sequence([*first.token_ids, 7, 7], max_tokens=1))
    assert second.num_cached == 140


def test_a_turn_whose_answer_was_rewritten_starts_near_the_end_of_its_prompt():
    model = Model(num_states=6)
    model.finish(Sequence([*range(100)], max_tokens=41))
    model.finish(second := Sequence([*range(97), 7, 7, 7, 7], max_tokens=1))
    assert second.num_cached == 92


def test_a_long_prompt_whose_question_was_rewritten_is_not_read_again(monkeypatch):
    monkeypatch.setattr("enginebay.backends.transformers.schedule.memory.QUESTION_TAIL", 20)
    model = Model(num_blocks=400, num_states=10)
    model.finish(Sequence([*range(320)], max_tokens=9))
    model.finish(second := Sequence([*range(305), *[7] * 30], max_tokens=1))
    assert second.num_cached == 300


def test_a_shared_system_prompt_is_computed_twice_at_most():
    sequences = [Sequence([*range(40), *[index] * 20], max_tokens=1) for index in range(5)]
    Model(num_states=20).finish(*sequences)
    assert [sequence.num_cached for sequence in sequences] == [0, 0, 40, 40, 40]


def test_no_chunk_ends_inside_a_span():
    media = MediaInputs((), [], spans=[range(3, 12), range(13, 16)])
    chunks = Model().finish(Sequence([0] * 20, max_tokens=1, media=media))
    assert [chunk.end for chunk in chunks] == [3, 12, 18, 20]
