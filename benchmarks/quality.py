"""What narrower weights cost in quality, against llama.cpp's rounding of the same weights."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from pydoc_data.topics import topics

import gguf
import numpy as np
from rich.table import Table

from enginebay.backends.transformers.kernels.cpu.abi import Format
from enginebay.backends.transformers.kernels.cpu.decoder import Decoder, Span
from enginebay.backends.transformers.kernels.cpu.library import Array, Matrix, widen
from enginebay.backends.transformers.load.arguments import read_arguments
from enginebay.backends.transformers.load.compiled import load_compiled
from enginebay.common.config.resolve import resolve
from enginebay.common.config.schema import ModelSpec
from enginebay.common.text.tokenizer import Tokenizer

from . import sides
from .compare import Bench, console
from .cpu import LARGE

PASSAGE_TOKENS = 256


def quality(bench: Bench) -> None:
    """KL divergence from float32, and perplexity, on Python's own language reference."""
    _measure(sides.SMOLLM, num_passages=40)


def quality_large(bench: Bench) -> None:
    """The same on SmolLM2-1.7B."""
    _measure(LARGE, num_passages=4)


def _measure(model: str, num_passages: int) -> None:
    tokenizer = Tokenizer.load(resolve(ModelSpec(model=model), "transformers").tokenizer_path)
    texts = map(tokenizer.encode, sorted(set(topics.values())))
    passages = [ids[:PASSAGE_TOKENS] for ids in texts if len(ids) >= PASSAGE_TOKENS][:num_passages]
    exact = _decoder(model, dtype="float32")
    expected = list(_logprobs(exact, passages))
    decoders: dict[str, Callable[[], Decoder]] = {
        "16 bits, the default": lambda: _decoder(model),
        "int8": lambda: _decoder(model, quantization="int8"),
        "rounded as Q8_0": lambda: _rounded(exact, "Q8_0"),
        "int4": lambda: _decoder(model, quantization="int4"),
        "rounded as Q4_0": lambda: _rounded(exact, "Q4_0"),
    }
    table = Table("", "KL divergence", "Perplexity", title=f"{model}, {len(passages)} passages")
    table.add_row("float32", "", f"{_perplexity(expected, passages):.3f}")
    for name, make in decoders.items():
        actual = list(_logprobs(make(), passages))
        pairs = zip(expected, actual, strict=True)
        divergence = np.mean([(np.exp(p) * (p - q)).sum(axis=1) for p, q in pairs])
        table.add_row(name, f"{divergence:.6f}", f"{_perplexity(actual, passages):.3f}")
    console.print(table)


def _decoder(model: str, **engine_args: str) -> Decoder:
    config = resolve(ModelSpec(model=model, engine_args=engine_args), "transformers")
    return load_compiled(config, read_arguments(config))[0].decoder


def _rounded(exact: Decoder, kind: str) -> Decoder:
    """llama.cpp's rounding at its best: activations stay exact, and the head has 8 bits."""

    def round_to(kind: str, matrix: Matrix) -> Matrix:
        scheme = gguf.GGMLQuantizationType[kind]
        weights = gguf.dequantize(gguf.quantize(widen(matrix.weights), scheme), scheme)
        return Matrix.of_floats(weights, matrix.bias)

    *layers, (head,) = exact.weights.projections
    projections = [tuple(round_to(kind, matrix) for matrix in group) for group in layers]
    weights = replace(exact.weights, projections=[*projections, (round_to("Q8_0", head),)])
    cache = {"cache_format": Format.F32, "num_blocks": PASSAGE_TOKENS // 16, "block_size": 16}
    return Decoder(exact.kernels, exact.blueprint, weights, **cache)


def _logprobs(decoder: Decoder, passages: list[list[int]]) -> Iterator[Array]:
    span = Span(0, PASSAGE_TOKENS, PASSAGE_TOKENS, list(range(PASSAGE_TOKENS // 16)))
    for token_ids in passages:
        logits = decoder.step(decoder.embed(token_ids), [span])[:-1]
        logits -= logits.max(axis=1, keepdims=True)
        yield logits - np.log(np.exp(logits).sum(axis=1, keepdims=True))


def _perplexity(logprobs: list[Array], passages: list[list[int]]) -> float:
    pairs = zip(logprobs, passages, strict=True)
    return float(np.exp(-np.mean([rows[range(len(rows)), ids[1:]] for rows, ids in pairs])))
