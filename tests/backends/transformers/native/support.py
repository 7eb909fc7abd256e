"""Runs a graph on several sequences, together and alone."""

import random

import numpy as np

from enginebay.backends.transformers.native.library import Kernels
from enginebay.backends.transformers.native.ops import Graph, Span
from enginebay.backends.transformers.native.program import Memory, Program
from enginebay.backends.transformers.weights.module import Linear
from enginebay.backends.transformers.weights.store import Store
from enginebay.backends.transformers.weights.tensor import Format, Tensor

NUM_BLOCKS = 192


def relative_error(actual, expected):
    return np.linalg.norm(actual - expected) / np.linalg.norm(expected)


def random_linear(rng, num_outputs, num_inputs, has_bias=False):
    weight = rng.standard_normal((num_outputs, num_inputs), np.float32) / np.float32(
        num_inputs**0.5
    )
    bias = Tensor.of("bias", rng.standard_normal(num_outputs, np.float32))
    return Linear(Tensor.of("weight", weight), bias if has_bias else None)


def dense(x, layer):
    return x @ layer.weight.floats().T + (layer.bias.floats() if layer.bias else 0)


def start(graph, kernels, cache_format=Format.F32, block_size=16):
    program = Program(graph, kernels, Memory(cache_format, block_size, NUM_BLOCKS, NUM_BLOCKS, 8))
    for memory in program.reserved:
        memory[:] = 0xFF  # NaN in every format: nothing may read what it did not write.
    return program


def run_together(program, prompts, output, seed):
    """Each prompt's rows, computed in random chunks, side by side, in shuffled blocks."""
    rng = random.Random(seed)
    blocks = rng.sample(range(NUM_BLOCKS), NUM_BLOCKS)
    results, states = [[] for _ in prompts], [None] * len(prompts)
    while todo := [i for i, ids in enumerate(prompts) if len(results[i]) < len(ids)]:
        spans = []
        for i in todo:
            ids = prompts[i][len(results[i]) :][: rng.choice([1, 1, 2, 9, 30, 130])]
            slots = {"state": states[i], "next_state": 2 * i + (states[i] == 2 * i)}
            spans.append(Span(ids, len(results[i]), len(ids), blocks[i :: len(prompts)], **slots))
            states[i] = slots["next_state"]
        rows = iter(program.run(spans, output))
        for i, span in zip(todo, spans, strict=True):
            results[i] += [next(rows) for _ in span.token_ids]
    return [np.stack(rows) for rows in results]


def run_invariantly(graph, kernels, prompts, output, seed=0, **memory):
    """The prompts' rows. No bit of them may depend on the batch, the chunks or the threads."""
    together = run_together(start(graph, kernels, **memory), prompts, output, seed)
    alone = start(graph, Kernels(kernels.variant, 1), **memory)
    for ids, rows in zip(prompts, together, strict=True):
        for count in (len(ids), min(3, len(ids))):
            span = Span(ids, 0, count, range(NUM_BLOCKS), next_state=0)
            np.testing.assert_array_equal(alone.run([span], output), rows[-count:])
    return together


def compute(kernels, build, *inputs, lengths=None, store=None, **memory):
    """What `build` makes of the arrays' rows, which are sequences of these lengths, or else one."""
    graph = Graph(store or Store(kernels), kernels.library)
    values = [
        graph.input(index, array.shape[1], lambda tokens, array=array: array[tokens.ids])
        for index, array in enumerate(inputs)
    ]
    graph.output("y", build(*values))
    prompts = np.split(np.arange(len(inputs[0])), np.cumsum(lengths or [0])[:-1])
    return np.concatenate(run_invariantly(graph, kernels, prompts, "y", len(inputs[0]), **memory))
