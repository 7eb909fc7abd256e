"""Each op against numpy, on seeded odd sizes, in each variant that this CPU can run."""

import math
import random

import numpy as np
import pytest

from enginebay.backends.transformers.native import ops
from enginebay.backends.transformers.native.library import Kernels, ffi
from enginebay.backends.transformers.weights.store import Store
from enginebay.backends.transformers.weights.tensor import Format, Unavailable
from tests.backends.transformers.native.support import (
    compute,
    dense,
    random_linear,
    relative_error,
    start,
)

pytestmark = pytest.mark.parametrize("seed", range(4))
WIDTHS = [1, 3, 16, 17, 40, 131]
LENGTHS = [1, 23, 70]


@pytest.fixture
def rng(seed):
    return np.random.default_rng(seed)


@pytest.fixture
def choose(seed, request):
    return random.Random(f"{request.function.__name__} {seed}").choice


@pytest.fixture
def randn(rng):
    return lambda *shape: rng.standard_normal(shape, np.float32)


def assert_close(actual, expected, tolerance=1e-5):
    np.testing.assert_allclose(actual, expected, rtol=tolerance, atol=tolerance)


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


def softmax(x):
    powers = np.exp(x - x.max(axis=-1, keepdims=True))
    return powers / powers.sum(axis=-1, keepdims=True)


def by_sequence(reference, lengths, *inputs):
    parts = [np.split(each.astype(float), np.cumsum(lengths)[:-1]) for each in inputs]
    return np.concatenate([reference(*each) for each in zip(*parts, strict=True)])


def test_norm(kernels, randn, choose, seed):
    size, is_centered = choose(WIDTHS), seed % 2 == 1
    x, weight, bias = (
        randn(5, 3 * size) + 1,
        choose([None, randn(size)]),
        choose([None, randn(size)]),
    )
    options = {"bias": bias, "is_centered": is_centered, "head_size": size}
    y = x.reshape(5, 3, size).astype(float)
    y -= is_centered * y.mean(axis=-1, keepdims=True)
    y /= np.sqrt((y**2).mean(axis=-1, keepdims=True) + 0.01)
    y = y * (1 if weight is None else weight) + (0 if bias is None else bias)
    assert_close(
        compute(kernels, lambda x: ops.norm(x, weight, 0.01, **options), x), y.reshape(5, -1)
    )


def test_add_and_multiply(kernels, randn, choose):
    size = choose(WIDTHS)
    x, y, number, constant = randn(5, size), randn(5, size), randn(5, 1), randn(size)

    def build(x, y, number):
        return ((x + y) * number + constant) * x * 0.5 + number + x

    np.testing.assert_array_equal(compute(kernels, build, x, y, number), build(x, y, number))


ACTIVATIONS = {
    "silu": lambda x: x * sigmoid(x),
    "gelu": lambda x: x * (1 + np.vectorize(math.erf)(x / 2**0.5)) / 2,
    "gelu_new": lambda x: x * (1 + np.tanh((2 / np.pi) ** 0.5 * (x + 0.044715 * x**3))) / 2,
    "relu2": lambda x: np.maximum(x, 0) ** 2,
    "sigmoid": sigmoid,
    "softplus": lambda x: np.logaddexp(x, 0),
    "exp": np.exp,
}


def test_activations(kernels, randn, choose):
    x = randn(5, choose(WIDTHS)) * np.float32([[0.01], [1], [3], [8], [20]])
    for name, reference in ACTIVATIONS.items():
        actual = compute(kernels, lambda x, name=name: ops.activate(x, name), x)
        assert_close(actual, reference(x.astype(float)))
    assert_close(compute(kernels, lambda x: ops.softcap(x, 3), x), 3 * np.tanh(x / 3))
    assert_close(compute(kernels, lambda x: ops.clamp(x, -1, 2), x), x.clip(-1, 2))
    assert_close(compute(kernels, ops.softmax, x), softmax(x))


def test_gather_split_and_concatenate(kernels, rng, randn, choose):
    x, columns = randn(5, 9), rng.integers(6, size=choose(WIDTHS))

    def build(x):
        left, right = x.split([3, 6])
        return ops.concatenate([ops.gather(right, columns), left * 2, x])

    expected = np.concatenate([x[:, 3:][:, columns], x[:, :3] * 2, x], axis=1)
    np.testing.assert_array_equal(compute(kernels, build, x), expected)


def test_rotate(kernels, rng, randn, choose):
    size = choose([2, 7, 16, 80])
    frequencies = tuple(rng.random(half := choose([1, size // 2])))
    rope, x = ops.Rope(frequencies, frequencies, 1.1), randn(sum(LENGTHS), 3 * size)

    def reference(x):
        heads = x.reshape(len(x), 3, size)
        turns = 1.1 * np.exp(1j * np.arange(len(x))[:, None, None] * frequencies)
        pairs = (heads[..., :half] + 1j * heads[..., half : 2 * half]) * turns
        return np.concatenate([pairs.real, pairs.imag, heads[..., 2 * half :]], -1).reshape(x.shape)

    actual = compute(kernels, lambda x: ops.rotate(x, rope, size), x, lengths=LENGTHS)
    assert_close(actual, by_sequence(reference, LENGTHS, x), 1e-4)


@pytest.mark.parametrize("format", [None, Format.Q8_0, Format.Q4_0])
def test_experts(kernels, rng, randn, choose, seed, format):
    num_groups, num_top, per_group = [(1, 1, 5), (4, 2, 3), (1, 1, 1), (3, 1, 11)][seed]
    count, size, inner = num_groups * per_group, choose([7, 70]), choose([5, 33, 100])
    top, eps = min(choose([2, 3]), count), choose([None, 0.1])
    stacks = [[random_linear(rng, inner, size, True) for _ in range(count)] for _ in range(2)]
    downs = [random_linear(rng, 9, inner) for _ in range(count)]
    x, scores, bias, gains = (
        randn(60, size),
        sigmoid(randn(60, count)),
        randn(count) / 4,
        randn(count),
    )

    def build(x, scores):
        options = {"bias": bias, "gains": gains, "eps": eps}
        routing = ops.route(scores, top, num_groups=num_groups, num_top_groups=num_top, **options)
        gate, up = ops.linear_by_slot(x, routing, *stacks)
        return ops.combine(*ops.linear_by_slot(gate * up, routing, downs, is_sorted=True), routing)

    def reference(x, scores):
        groups = (scores + bias).reshape(num_groups, -1)
        groups[np.argsort(-np.sort(groups)[:, -2:].sum(axis=1))[num_top:]] = -np.inf
        ids = np.argsort(-groups.ravel())[:top]
        weights = scores[ids] * gains[ids] / (1 if eps is None else scores[ids].sum() + eps)
        return weights @ [
            dense(dense(x, stacks[0][i]) * dense(x, stacks[1][i]), downs[i]) for i in ids
        ]

    actual = compute(kernels, build, x, scores, store=Store(kernels, format))
    tolerance = {None: 1e-5, Format.Q8_0: 0.02, Format.Q4_0: 0.2}[format]
    assert relative_error(actual, np.stack(list(map(reference, x, scores)))) < tolerance


def test_a_slot_may_stay_empty(kernels, rng, randn):
    layers = [random_linear(rng, 5, 19, True) for _ in range(3)]
    x, ids = randn(40, 19), rng.integers(-1, 3, (40, 1))

    def build(x, ids):
        routing = ops.group(ids, 3)
        return ops.combine(*ops.linear_by_slot(x, routing, layers), routing)

    expected = [dense(row, layers[id]) * (id >= 0) for row, (id,) in zip(x, ids, strict=True)]
    assert_close(compute(kernels, build, x, ids), expected)


def attention(q, k, v, num_heads, window=0, cap=None, sinks=None):
    length = len(q)
    k, v = (each.reshape(length, num_heads, -1) for each in (k, v))
    q = q.reshape(length, -1, k.shape[-1])
    k, v = (each.repeat(q.shape[1] // num_heads, axis=1).swapaxes(0, 1) for each in (k, v))
    scores = q.swapaxes(0, 1) @ k.swapaxes(1, 2) * 0.3
    scores = cap * np.tanh(scores / cap) if cap else scores
    scores = np.where(np.triu(np.tri(length), 1 - (window or length)), scores, -np.inf)
    extra = np.zeros((len(scores), length, 1)) + (
        -np.inf if sinks is None else sinks[:, None, None]
    )
    weights = softmax(np.concatenate([scores, extra], axis=-1))[..., :-1]
    return (weights @ v).swapaxes(0, 1).reshape(length, -1)


@pytest.mark.parametrize(("format", "tolerance"), [(Format.F32, 1e-5), (Format.F16, 2e-3)])
def test_attention(kernels, randn, choose, seed, format, tolerance):
    """The longest sequence has three segments, which its last tokens read as separate tasks."""
    kv_heads, key_size, value_size = choose([1, 2]), choose([6, 16, 40]), choose([3, 32, 80])
    heads, window = kv_heads * choose([1, 3, 7]), [0, 5, 300, 0][seed]
    cap, sinks, lengths = choose([None, 2]), choose([None, randn(heads)]), [1, 23, 600]
    q, k, v = (
        randn(624, n) for n in (heads * key_size, kv_heads * key_size, kv_heads * value_size)
    )

    def build(q, k, v):
        return ops.attend(q, ops.write_cache(k, v, kv_heads, window), 0.3, softcap=cap, sinks=sinks)

    memory = {"cache_format": format, "block_size": 16 * (1 + seed % 2)}
    actual = compute(kernels, build, q, k, v, lengths=lengths, **memory)
    expected = by_sequence(lambda *x: attention(*x, kv_heads, window, cap, sinks), lengths, q, k, v)
    assert relative_error(actual, expected) < tolerance


def test_a_float16_cache_holds_numbers_beyond_its_range(kernels, randn, seed):
    size = [1e5, 1e-9, 1e20, 3e4][seed]
    q, k, v = randn(40, 8) / size, randn(40, 8) * size, randn(40, 8) * size

    def build(q, k, v):
        return ops.attend(q, ops.write_cache(k, v, 1), 0.3)

    actual = compute(kernels, build, q, k, v, cache_format=Format.F16).astype(float)
    assert relative_error(actual, attention(q, k, v.astype(float), 1)) < 2e-3


def test_convolve(kernels, randn, choose, seed):
    size, taps = choose(WIDTHS), 1 + seed
    x, weight, bias = randn(sum(LENGTHS), size), randn(size, taps), choose([None, randn(size)])

    def reference(x):
        padded = np.pad(x, ((taps - 1, 0), (0, 0)))
        y = sum(padded[tap : tap + len(x)] * weight[:, tap] for tap in range(taps))
        return y if bias is None else y + bias

    actual = compute(kernels, lambda x: ops.convolve(x, weight, bias), x, lengths=LENGTHS)
    assert_close(actual, by_sequence(reference, LENGTHS, x))


@pytest.mark.parametrize("is_delta", [False, True])
def test_scan(kernels, randn, choose, is_delta):
    key_heads, key_size, value_size = choose([1, 2]), choose([1, 7, 32]), choose(WIDTHS)
    heads, length = key_heads * choose([1, 3]), sum(LENGTHS)
    inputs = [randn(length, key_heads * key_size) / np.float32(2 * key_size**0.5) for _ in range(2)]
    inputs += [
        randn(length, heads * value_size),
        *(sigmoid(randn(length, heads)) for _ in range(2)),
    ]

    def reference(*rows):
        state, outputs = np.zeros((heads, key_size, value_size)), []
        for q, k, v, decay, rate in zip(*rows, strict=True):
            q, k = (each.reshape(key_heads, 1, -1).repeat(heads // key_heads, 0) for each in (q, k))
            state *= decay[:, None, None]
            update = (v.reshape(heads, 1, -1) - is_delta * k @ state) * rate[:, None, None]
            state += k.swapaxes(1, 2) @ update
            outputs.append((q @ state).ravel())
        return outputs

    actual = compute(
        kernels, lambda *x: ops.scan(*x, key_size, is_delta=is_delta), *inputs, lengths=LENGTHS
    )
    assert_close(actual, by_sequence(reference, LENGTHS, *inputs))


def test_calibration_measures_each_channels_share_of_the_energy(kernels, rng, randn, choose):
    x, graph = (
        randn(20, choose(WIDTHS)),
        ops.Graph(Store(kernels), kernels.library, measures_energy=True),
    )
    rows = graph.input("x", x.shape[1], lambda tokens: x)
    graph.output("y", ops.linear(rows, random_linear(rng, 3, x.shape[1])))
    start(graph, kernels).run([ops.Span(range(20), 0, 20, [0, 1])], "y")
    assert_close(graph.energies["weight"], (x**2 / (x**2).sum(axis=1, keepdims=True)).sum(axis=0))


def test_one_streams_attention_has_a_task_for_each_of_many_threads(kernels, seed):
    graph, length = ops.Graph(Store(kernels), kernels.library), 1024 * (1 + seed // 2)
    x = graph.input("x", 8 * 16, lambda tokens: 1)
    graph.output("y", ops.attend(x, ops.write_cache(x, x, 8), 1))
    program, costs = start(graph, Kernels(kernels.variant, 32)), ffi.new("Cost[3]")
    program.run([ops.Span([0], length - 1, 1, range(128))], "y", costs)
    assert costs[1].num_tasks >= 32
    assert costs[1].num_barriers == 2


def test_sizes_that_disagree_never_reach_the_kernels(kernels, rng, randn, seed):
    x = ops.Graph(Store(kernels), kernels.library).input("x", 12, len)
    wrong = [5, 7, 13, 24][seed]
    narrow = x.graph.buffer(wrong)
    for attempt in (
        lambda: x + narrow,
        lambda: x.chunks(wrong),
        lambda: ops.norm(x, randn(wrong), 0),
        lambda: ops.gather(x, np.array([wrong + 7])),
        lambda: ops.linear(x, random_linear(rng, 3, wrong)),
        lambda: ops.route(x, 1, num_groups=wrong),
        lambda: ops.route(x, wrong + 8),
        lambda: ops.rotate(x, ops.Rope((1,) * wrong, (1,) * wrong, 1), 6),
        lambda: ops.write_cache(x, x, wrong),
        lambda: ops.attend(x, ops.write_cache(narrow, x, 1), 1),
        lambda: ops.convolve(x, randn(wrong, 3)),
        lambda: ops.scan(x, x, x, narrow, narrow, 12),
    ):
        with pytest.raises(Unavailable):
            attempt()
