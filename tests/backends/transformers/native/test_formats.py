"""Products with each format of weights equal those with its dequantized numbers."""

import random

import gguf
import numpy as np
import pytest
import torch

from enginebay.backends.transformers.native import ops
from enginebay.backends.transformers.native.library import Kernels, c_matrices, ffi
from enginebay.backends.transformers.weights.module import Linear
from enginebay.backends.transformers.weights.store import Store
from enginebay.backends.transformers.weights.tensor import (
    FLOAT_DTYPES,
    Format,
    Tensor,
    Unavailable,
    narrow,
)
from tests.backends.transformers.native.support import compute, dense, relative_error

PACKED = [each for each in Format if each not in (*FLOAT_DTYPES, Format.I8, Format.BF16_DOT)]
FORMATS = pytest.mark.parametrize("format", [*FLOAT_DTYPES, *PACKED], ids=lambda each: each.name)


def random_tensor(rng, format, num_outputs, num_inputs):
    """A quantized one has random bytes, so that every level and scale occurs."""
    if format in FLOAT_DTYPES:
        return Tensor.of(
            "w", narrow(rng.standard_normal((num_outputs, num_inputs), np.float32), format)
        )
    kind = gguf.GGMLQuantizationType(format)
    length, size = gguf.GGML_QUANT_SIZES[kind]
    count = -(-num_inputs // length)
    blocks = rng.integers(256, size=(4 * num_outputs * count + 400, size), dtype=np.uint8)
    if format == Format.MXFP4:
        blocks[:, 0] = 120 + blocks[:, 0] % 8
    with np.errstate(all="ignore"):
        is_finite = np.isfinite(gguf.dequantize(blocks, kind)).all(axis=1)
    data = blocks[is_finite][: num_outputs * count].reshape(num_outputs, -1)
    return Tensor("w", (num_outputs, count * length), format, lambda: data)


def multiply(kernels, matrix, x):
    x, y = (
        np.ascontiguousarray(x, np.float32),
        np.full((len(x), matrix.shape[0]), np.nan, np.float32),
    )
    kernels.linear(c_matrices([matrix]), x.ctypes.data, len(x), y.ctypes.data)
    return y


def test_the_formats_are_numbered_alike_everywhere():
    ours = {each.name: each.value for each in Format if each != Format.I8}
    assert ffi.typeof("Format").relements == ours
    assert all(gguf.GGMLQuantizationType[each.name] == each for each in [*FLOAT_DTYPES, *PACKED])


@FORMATS
def test_a_product_equals_numpys_and_ignores_the_other_rows(kernels, format):
    """The inputs have 8 bits, so that rounding them hides no mistake."""
    choose, rng = random.Random(format.name).choice, np.random.default_rng(0)
    alone = Kernels(kernels.variant, 1)
    for num_rows in (*range(1, 10), 17, 53):
        outputs = choose([1, 3, 16, 33, 100, 1733])
        weight = random_tensor(
            rng, format, outputs, choose([1, 7, 65, 576, 2100]) if outputs < 1000 else 70
        )
        layer = Linear(
            weight, choose([None, Tensor.of("b", rng.standard_normal(outputs, np.float32))])
        )
        (matrix,) = Store(kernels).load([layer])
        x = rng.integers(-127, 128, (num_rows, weight.shape[1]))
        x[:, ::32] = 127
        actual = multiply(kernels, matrix, x)
        bound = np.abs(x) @ np.abs(weight.floats()).T + 1
        assert (np.abs(actual - dense(x, layer)) < 3e-6 * bound).all()
        assert np.array_equal(actual[-1:], multiply(alone, matrix, x[-1:]))


@pytest.mark.parametrize("format", PACKED, ids=lambda each: each.name)
def test_the_largest_sums_do_not_overflow(kernels, format):
    weight = random_tensor(np.random.default_rng(0), format, 600, 256)
    x = 127 * np.where(weight.floats()[:64] < 0, -1, 1)
    x = np.concatenate([x, np.full((1, 256), 127)])
    (matrix,) = Store(kernels).load([Linear(weight)])
    bound = np.abs(x) @ np.abs(weight.floats()).T + 1
    assert (np.abs(multiply(kernels, matrix, x) - x @ weight.floats().T) < 3e-6 * bound).all()


@FORMATS
def test_a_row_that_is_not_finite_spoils_only_itself(kernels, format):
    rng = np.random.default_rng(0)
    (matrix,) = Store(kernels).load([Linear(random_tensor(rng, format, 40, 70))])
    x = rng.standard_normal((4, matrix.shape[1]))
    clean = multiply(kernels, matrix, x)
    x[1, 5], x[2, 69], x[3] = np.nan, np.inf, 0
    output = multiply(kernels, matrix, x)
    assert np.array_equal(output[0], clean[0])
    assert not np.isfinite(output[1:3]).any()
    assert not output[3].any()


def test_layers_of_any_formats_and_orders_of_columns_share_an_input(kernels):
    rng = np.random.default_rng(0)
    tensors = [random_tensor(rng, each, 20, 256) for each in (Format.Q4_K, Format.Q6_K, Format.F16)]
    tensors.append(
        Tensor("w", (20, 256), Format.Q4_K, tensors[0].read, columns=rng.permutation(256))
    )
    x, layers = rng.standard_normal((30, 256), np.float32), list(map(Linear, tensors))
    actual = compute(kernels, lambda x: ops.concatenate(ops.linears([(x, layers)])), x)
    for part, layer in zip(np.split(actual, 4, axis=1), layers, strict=True):
        assert relative_error(part, dense(x, layer)) < 0.02


def test_rows_that_are_not_whole_blocks_are_refused(kernels):
    data = random_tensor(np.random.default_rng(0), Format.Q4_K, 4, 256).read()
    for shape in [(4, 288), (5, 256), (4, 512)]:
        with pytest.raises(Unavailable, match="Q4_K tensor cannot be"):
            Store(kernels).load([Linear(Tensor("w", shape, Format.Q4_K, lambda: data))])


@pytest.mark.parametrize(("format", "limit"), [(Format.Q8_0, 127), (Format.Q4_0, -8)])
def test_quantizing_loses_less_than_plain_rounding(kernels, format, limit):
    rng = np.random.default_rng(0)
    weights = (rng.standard_normal((70, 256)) * rng.random((70, 1))).astype(np.float32)
    groups = weights.reshape(-1, 32)
    scales = np.take_along_axis(groups, np.abs(groups).argmax(1, keepdims=True), 1) / limit
    plain = np.minimum((groups / scales).round(), 127 if limit > 0 else 7) * scales
    (matrix,) = Store(kernels, format).load([Linear(Tensor.of("w", weights))])
    ours = multiply(kernels, matrix, np.eye(256)).T
    assert relative_error(ours, weights) < 0.98 * relative_error(plain, groups)


def test_the_bfloat16_dot_product_rounds_its_input(kernels):
    if kernels.variant != "avx512_bf16":
        pytest.skip("needs AVX-512 BF16; test_other_cpus.py emulates it")
    rng = np.random.default_rng(0)
    layer, x = (
        Linear(random_tensor(rng, Format.BF16, 33, 2300)),
        rng.standard_normal((40, 2300), np.float32),
    )
    actual = compute(
        kernels, lambda x: ops.linear(x, layer), x, store=Store(kernels, rounds_inputs=True)
    )
    assert relative_error(actual, dense(torch.tensor(x).bfloat16().double().numpy(), layer)) < 1e-5


def test_narrowing_rounds_as_torch_does():
    x = np.random.default_rng(0).standard_normal(100_000, np.float32)
    for format, dtype in ((Format.BF16, torch.bfloat16), (Format.F16, torch.float16)):
        narrowed = Tensor.of("x", narrow(x, format)).floats()
        assert np.array_equal(narrowed, torch.tensor(x).to(dtype).float().numpy())


@pytest.mark.parametrize("shape", [(1, 1), (3, 65), (33, 7), (100, 576), (1733, 70)])
def test_interleaved_weights_give_the_same_product(kernels, shape):
    rng = np.random.default_rng(0)
    weight, bias = (rng.standard_normal(each, np.float32) for each in (shape, shape[0]))
    layer = Linear(Tensor.of("w", weight), Tensor.of("b", bias))
    (matrix,) = Store(kernels, interleaves=True).load([layer])
    assert matrix.is_interleaved
    whole = multiply(kernels, matrix, x := rng.standard_normal((53, shape[1])))
    assert relative_error(whole, x @ weight.T + bias) < 1e-5
    for count in range(1, 8):
        np.testing.assert_array_equal(multiply(kernels, matrix, x[-count:]), whole[-count:])
