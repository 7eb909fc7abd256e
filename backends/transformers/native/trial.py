"""Runs a decoder on one prompt, outside the engine: to check it, or to calibrate it."""

import random
from collections.abc import Iterator, Sequence
from itertools import accumulate

from ..weights.module import Module
from ..weights.store import Store
from ..weights.tensor import Array, Format
from .library import Kernels
from .models import Decoder
from .ops import Graph, Span
from .program import PAGE, Memory, Program

CALIBRATION_TOKENS = 128


def run_prompt(
    graph: Graph, kernels: Kernels, chunks: Sequence[Sequence[int]], *, is_long: bool = False
) -> Iterator[Array]:
    """The logits of each chunk of a prompt, which resumes from the one before."""
    block_size = -(-sum(map(len, chunks)) // PAGE) * PAGE
    program = Program(graph, kernels, Memory(Format.F32, block_size, 1, 1, num_states=2))
    positions = accumulate(map(len, chunks), initial=0)
    for index, (ids, position) in enumerate(zip(chunks, positions, strict=False)):
        state, next_state = (index - 1) % 2 if index else None, index % 2
        span = Span(ids, position, len(ids), [0], (), state, next_state, is_long)
        yield program.run([span], "logits")


def measure_energy(decoder: Decoder, checkpoint: Module, kernels: Kernels) -> dict[str, Array]:
    """What `Store.calibrate` gives.

    A model's loud channels are much the same for any input, so random tokens reveal them, and
    favour no language or subject.
    """
    graph = Graph(Store(kernels), kernels.library, measures_energy=True)
    decoder.build(graph, checkpoint)
    vocab_size = graph.outputs["logits"][0].width
    next(
        run_prompt(
            graph, kernels, [random.Random(0).choices(range(vocab_size), k=CALIBRATION_TOKENS)]
        )
    )
    return graph.energies or {}
