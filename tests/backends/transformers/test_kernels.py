"""Each CPU kernel against torch, on seeded random shapes, in each variant that this CPU can run."""

import random
from dataclasses import replace

import numpy as np
import pytest
import torch
from torch.nn import functional

from enginebay.backends.transformers.kernels.cpu.abi import Activation, Format
from enginebay.backends.transformers.kernels.cpu.decoder import (
    Blueprint,
    Decoder,
    Norm,
    Rope,
    Span,
    Weights,
)
from enginebay.backends.transformers.kernels.cpu.library import Kernels, Matrix, supported_variants

DTYPES = {Format.F32: torch.float32, Format.F16: torch.float16, Format.BF16: torch.bfloat16}
FORMATS = (*DTYPES, Format.INT8, Format.INT4)


@pytest.fixture(scope="module", params=supported_variants())
def kernels(request):
    return Kernels(request.param, 3)


def make_matrix(kernels, weights, format, bias=None):
    """The matrix, and the float32 weights that it stands for."""
    weights = weights.to(DTYPES.get(format, torch.float32))
    stored = weights.view(torch.uint16) if format == Format.BF16 else weights
    matrix = Matrix.of_floats(stored.numpy(), None if bias is None else bias.numpy())
    if format in DTYPES:
        return matrix, weights.float()
    data = np.empty(kernels.quantized_size(matrix, format), np.uint8)
    kernels.quantize(matrix, target := replace(matrix, weights=data, format=format))
    return target, dequantize(target)


def dequantize(matrix):
    """Reads the layout that matmul.h describes."""
    (rows, columns), is_int8 = matrix.shape, matrix.format == Format.INT8
    pairs, groups = -(-rows // 32), -(-columns // 32)
    planes, scales = np.split(matrix.weights, [-pairs * groups * 64])
    parts = planes.reshape(2, 4, -1)[..., : pairs * groups * (128 if is_int8 else 64)]
    if is_int8:
        levels = parts.view(np.int8).reshape(2, 4, pairs, groups, 4, 16, 2)
    else:
        packed = parts.reshape(2, 4, pairs, groups, 1, 16, 4).astype(np.int16)
        levels = np.concatenate([packed & 15, packed >> 4], axis=4) - 8
    scales = scales.view(np.float16).astype(np.float32).reshape(pairs, groups, 2, 16)
    weights = np.einsum("spagioj,agso->asogpij", levels, scales).reshape(32 * pairs, -1)
    return torch.from_numpy(weights[:rows, :columns].astype(np.float32))


def linear(kernels, matrix, x):
    output = torch.full((len(x), matrix.shape[0]), torch.nan)
    kernels.linear(matrix, x.data_ptr(), len(x), output.data_ptr())
    return output


def relative_error(actual, expected):
    return float((torch.as_tensor(actual) - expected).norm() / expected.norm())


@pytest.mark.parametrize("format", FORMATS, ids=lambda format: format.name)
def test_linear_equals_torch_and_ignores_the_other_rows(kernels, format):
    shapes = random.Random(format.name)
    torch.manual_seed(0)
    for num_rows in (*range(1, 10), 17, 31):
        outputs = shapes.choice([1, 3, 16, 33, 100, 1733])
        inputs = shapes.choice([1, 7, 32, 65, 576, 1025, 2100]) if outputs < 1000 else 70
        bias = torch.randn(outputs) if num_rows % 2 else None
        matrix, weights = make_matrix(kernels, torch.randn(outputs, inputs), format, bias)
        x = torch.randn(num_rows, inputs)
        actual = linear(kernels, matrix, x)
        tolerance = {Format.INT8: 2e-4, Format.INT4: 3e-2}.get(format, 1e-5) * inputs**0.5
        torch.testing.assert_close(
            actual, functional.linear(x, weights, bias), rtol=0, atol=tolerance
        )
        assert torch.equal(actual[-1:], linear(Kernels(kernels.variant, 1), matrix, x[-1:]))


@pytest.mark.parametrize("format", FORMATS, ids=lambda format: format.name)
def test_a_row_that_is_not_finite_spoils_only_itself(kernels, format):
    torch.manual_seed(0)
    matrix, _ = make_matrix(kernels, torch.randn(40, 70), format)
    x = torch.randn(4, 70)
    clean = linear(kernels, matrix, x)
    x[1, 5], x[2, 69], x[3] = torch.nan, torch.inf, 0
    output = linear(kernels, matrix, x)
    assert torch.equal(output[0], clean[0])
    assert not output[1:3].isfinite().any()
    assert not output[3].any()


@pytest.mark.parametrize(("format", "limit"), [(Format.INT8, 127), (Format.INT4, -8)])
def test_quantizing_loses_less_than_plain_rounding(kernels, format, limit):
    torch.manual_seed(0)
    weights = torch.randn(64, 256) * torch.rand(64, 1)
    groups = weights.view(-1, 32)
    scales = groups.gather(1, groups.abs().argmax(1, keepdim=True)) / limit
    plain = (groups / scales).round().clamp(max=127 if limit > 0 else 7) * scales
    _, ours = make_matrix(kernels, weights, format)
    assert relative_error(ours, weights) < 0.98 * relative_error(plain, groups)


def test_the_bfloat16_dot_product_rounds_its_input(kernels):
    if kernels.variant != "avx512_bf16":
        pytest.skip("needs AVX-512 BF16; test_other_cpus.py emulates it")
    torch.manual_seed(0)
    matrix, weights = make_matrix(kernels, torch.randn(33, 1100), Format.BF16)
    x = torch.randn(7, 1100)
    actual = linear(kernels, replace(matrix, format=Format.BF16_DOT), x)
    assert relative_error(actual, x.bfloat16().float() @ weights.T) < 1e-5


class RandomDecoder:
    """A two-layer model with a random choice of the step's features, and its torch reference."""

    def __init__(self, kernels, seed, format=Format.F32):
        choose = random.Random(seed).choice
        torch.manual_seed(seed)
        self.size, inner, dim = choose([24, 37, 64]), choose([19, 96]), choose([6, 16, 40, 64, 80])
        kv_heads = choose([1, 2, 3])
        heads, frequencies = (
            kv_heads * choose([1, 3, 7]),
            torch.rand(choose([1, dim // 2])).tolist(),
        )
        self.blueprint = Blueprint(
            **{"num_heads": heads, "num_kv_heads": kv_heads, "head_dim": dim, "norm_eps": 1e-3},
            **{"activation": choose([*Activation]), "attention_scale": dim**-0.5},
            **{"windows": (choose([1, 5, 21]), 0), "layer_ropes": (0, choose([-1, 0]))},
            **{"ropes": (Rope(frequencies, frequencies, 1.1),), "residual_scale": 0.7},
            **{"attention_softcap": choose([0, 2]), "logit_softcap": choose([0, 3])},
            logit_scale=choose([1, 0.5]),
        )
        has_bias = choose([False, True])
        self.matrices = []

        def norm(size):
            bias = torch.randn(size).numpy() if has_bias else None
            return Norm((torch.rand(size) + 0.5).numpy(), bias)

        def projection(inputs, *outputs):
            biases = [torch.randn(size) if has_bias else None for size in outputs]
            made = [
                make_matrix(kernels, torch.randn(size, inputs) / inputs**0.5, format, bias)
                for size, bias in zip(outputs, biases, strict=True)
            ]
            self.matrices.append([(w, bias) for (_, w), bias in zip(made, biases, strict=True)])
            return tuple(matrix for matrix, _ in made)

        roles = ["attention_norm", *choose([[], ["q_norm", "k_norm"]])]
        roles += choose(
            [[], ["mlp_norm"], ["attention_output_norm", "mlp_norm", "mlp_output_norm"]]
        )
        norms = [{r: norm(dim if r[1] == "_" else self.size) for r in roles} for _ in range(2)]
        shapes = [
            (self.size, heads * dim, kv_heads * dim, kv_heads * dim),
            (heads * dim, self.size),
        ]
        shapes += [(self.size, *[inner] * choose([1, 2])), (inner, self.size)]
        projections = [projection(*shape) for shape in [*shapes, *shapes, (self.size, 45)]]
        self.weights = Weights(np.zeros(0), norms, norm(self.size), projections)

    def decoder(self, kernels, cache_format, block_size=16):
        cache = {"cache_format": cache_format, "num_blocks": 24, "block_size": block_size}
        decoder = Decoder(kernels, self.blueprint, self.weights, **cache)
        decoder._cache[:] = 0xFF  # NaN in both formats: nothing may read what it did not write.
        return decoder

    def reference(self, x):
        b, matrices = self.blueprint, iter(self.matrices)

        def project(x):
            return [functional.linear(x, *each) for each in next(matrices)]

        for norms, window, rope in zip(self.weights.norms, b.windows, b.layer_ropes, strict=True):
            normed = self.norm(x, norms["attention_norm"])
            q, k, v = (each.view(len(x), -1, b.head_dim) for each in project(normed))
            q, k = self.norm(q, norms.get("q_norm")), self.norm(k, norms.get("k_norm"))
            if rope == 0:
                q, k = self.rotate(q), self.rotate(k)
            (update,) = project(self.attend(q, k, v, window or len(x)))
            x = x + self.norm(update, norms.get("attention_output_norm")) * b.residual_scale
            gate, *up = project(self.norm(x, norms["mlp_norm"]) if "mlp_norm" in norms else normed)
            is_silu = b.activation == Activation.SILU
            inner = functional.silu(gate) if is_silu else functional.gelu(gate, approximate="tanh")
            (update,) = project(inner * up[0] if up else inner)
            x = x + self.norm(update, norms.get("mlp_output_norm")) * b.residual_scale
        (logits,) = project(self.norm(x, self.weights.final_norm))
        return softcap(logits * b.logit_scale, b.logit_softcap)

    def norm(self, x, norm):
        if norm is None:
            return x
        arguments = x, x.shape[-1:], *(torch.from_numpy(each) for each in norm if each is not None)
        return (functional.rms_norm if norm.bias is None else functional.layer_norm)(
            *arguments, eps=self.blueprint.norm_eps
        )

    def rotate(self, x):
        (rope,) = self.blueprint.ropes
        angles = torch.arange(len(x))[:, None, None] * torch.tensor(rope.frequencies)
        cos, sin, half = angles.cos() * rope.scale, angles.sin() * rope.scale, angles.shape[-1]
        a, b, rest = x.split([half, half, x.shape[-1] - 2 * half], dim=-1)
        return torch.cat([a * cos - b * sin, b * cos + a * sin, rest], dim=-1)

    def attend(self, q, k, v, window):
        b = self.blueprint
        k, v = (each.repeat_interleave(b.num_heads // b.num_kv_heads, 1) for each in (k, v))
        scores = softcap(
            torch.einsum("qhd,khd->hqk", q, k) * b.attention_scale, b.attention_softcap
        )
        seen = torch.ones(len(q), len(q), dtype=torch.bool).tril().triu(1 - window)
        weights = scores.masked_fill(~seen, -torch.inf).softmax(-1)
        return torch.einsum("hqk,khd->qhd", weights, v).flatten(1)


def softcap(x, cap):
    return cap * (x / cap).tanh() if cap else x


def run_together(decoder, inputs, seed):
    """The sequences' logits, computed in random chunks, side by side, in shuffled blocks."""
    rng = random.Random(seed)
    blocks = rng.sample(range(24), 24)
    outputs = [[] for _ in inputs]
    while spans := {
        index: Span(start, count, count, blocks[index :: len(inputs)])
        for index, x in enumerate(inputs)
        if (count := min(rng.choice([1, 1, 2, 9, 30]), len(x) - (start := len(outputs[index]))))
    }:
        rows = torch.cat([inputs[i][s.position :][: s.num_tokens] for i, s in spans.items()])
        logits = iter(decoder.step(rows.numpy(), list(spans.values())))
        for index, span in spans.items():
            outputs[index] += [next(logits) for _ in range(span.num_tokens)]
    return [np.stack(rows) for rows in outputs]


@pytest.mark.parametrize("seed", range(12))
def test_step_equals_torch(kernels, seed):
    model = RandomDecoder(kernels, seed)
    inputs = [torch.randn(length, model.size) for length in (1, 23, 101)]
    for cache_format, tolerance in ((Format.F32, 2e-5), (Format.F16, 3e-3)):
        decoder = model.decoder(kernels, cache_format, block_size=16 * (1 + seed % 2))
        for x, logits in zip(inputs, run_together(decoder, inputs, seed), strict=True):
            assert relative_error(logits, model.reference(x)) < tolerance


@pytest.mark.parametrize("format", FORMATS, ids=lambda format: format.name)
@pytest.mark.parametrize("seed", range(3))
def test_no_bit_depends_on_the_batch_the_chunks_or_the_threads(kernels, format, seed):
    model = RandomDecoder(kernels, seed, format)
    inputs = [torch.randn(length, model.size) for length in (70, 5, 90)]
    together = run_together(model.decoder(kernels, Format.F16), inputs, seed)
    alone = model.decoder(Kernels(kernels.variant, 1), Format.F16)
    for x, logits in zip(inputs, together, strict=True):
        last = alone.step(x.numpy(), [Span(0, len(x), 3, list(range(6)))])
        assert np.array_equal(last, logits[-3:])
        assert relative_error(logits, model.reference(x)) < (
            0.05 if format == Format.INT4 else 3e-3
        )
