"""Ops that know a token's position, or read the tokens before it."""

from dataclasses import dataclass

import numpy as np
from msgspec import Struct

from ...weights.tensor import Array
from .graph import Graph, Op, Tokens, Value, divide, require


class Rope(Struct, frozen=True):
    frequencies: tuple[float, ...]
    long_frequencies: tuple[float, ...]
    """What LongRoPE uses for a long sequence. For other kinds of RoPE they are the same."""
    scale: float
    axes: tuple[int, ...] = ()
    """For M-RoPE, which of a token's three positions each frequency takes."""


@dataclass(frozen=True, slots=True, eq=False)
class Cache:
    """A layer's keys and values."""

    num_heads: int
    key_size: int
    value_size: int
    window: int
    """How many positions a token sees, itself included; 0 is all."""

    @property
    def shape(self) -> tuple[int, int, int]:
        return self.num_heads, self.key_size, self.value_size


@dataclass(frozen=True, slots=True, eq=False)
class State:
    """The floats that a recurrent op keeps for a sequence."""

    size: int


def rotate(x: Value, rope: Rope | None, head_size: int) -> Value:
    """RoPE on as much of each head as it has frequencies for."""
    if rope is None:
        return x
    width = 2 * len(rope.frequencies)
    require(divide(x.width, head_size) > 0 and width <= head_size, "RoPE", head_size, width)
    frequencies = np.array([rope.frequencies, rope.long_frequencies], np.float32)

    def rotations(tokens: Tokens) -> Array:
        """The angles are rounded to float32, as transformers rounds them."""
        own = frequencies[tokens.by_row([int(span.is_long) for span in tokens.spans])]
        angles = own * tokens.positions.astype(np.float32)[:, None]
        for span, first in zip(tokens.spans, tokens.first_rows, strict=False):
            if places := span.rope_positions:
                rows = slice(first, first + len(places))
                angles[rows] = own[rows] * np.array(places, np.float32)[:, rope.axes]
        return np.concatenate([np.cos(angles), np.sin(angles)], axis=1) * rope.scale

    return x.graph.add(
        "ROTATE", x.width, x, x.graph.input(rope, width, rotations), head_size=head_size
    )


def write_cache(keys: Value, values: Value, num_heads: int, window: int = 0) -> Cache:
    require(window >= 0, "the cache", window)
    cache = Cache(num_heads, divide(keys.width, num_heads), divide(values.width, num_heads), window)
    keys.graph.ops.append(Op("CACHE", None, (keys, values), {"cache": cache}))
    return cache


def attend(
    queries: Value,
    cache: Cache,
    scale: float,
    *,
    reach: Value | None = None,
    softcap: float | None = None,
    sinks: Array | None = None,
) -> Value:
    """`reach` has the first position that a row sees, and the one after its last.

    By default that is the cache's window, up to the token itself or to the end of its image.
    """
    layer_type = "sliding_attention" if cache.window else "full_attention"

    def causal(tokens: Tokens) -> Array:
        ends = tokens.positions + 1
        begins = np.maximum(ends - cache.window, 0) * bool(cache.window)
        for span, first in zip(tokens.spans, tokens.first_rows, strict=False):
            for run in span.both_ways.get(layer_type, ()):
                row = first - span.position
                ends[row + max(run.start, span.position) : row + run.stop] = run.stop
        return np.array([begins, ends]).T

    graph, num_heads = queries.graph, divide(queries.width, cache.key_size)
    divide(num_heads, cache.num_heads)
    require(sinks is None or sinks.size == num_heads, "sinks", num_heads)
    return graph.add(
        *("ATTEND", num_heads * cache.value_size, queries),
        reach or graph.input(("causal", cache.window), 2, causal),
        None if sinks is None else graph.constant(sinks),
        cache=cache,
        scale=scale,
        high=softcap or 0,
    )


def both_ways(graph: Graph, radius: int | None = None) -> Value:
    """The `reach` of tokens that see their whole span, or those within `radius` on either side."""

    def reach(tokens: Tokens) -> Array:
        lengths = tokens.by_row([len(span.token_ids) for span in tokens.spans])
        width = lengths if radius is None else radius
        ends = np.minimum(tokens.positions + width + 1, lengths)
        return np.stack([np.maximum(tokens.positions - width, 0), ends], axis=1)

    require((radius or 0) >= 0, "attention", radius or 0)
    return graph.input(("both ways", radius), 2, reach)


def convolve(x: Value, weight: Array, bias: Array | None = None) -> Value:
    """A causal convolution of each channel. `weight` is [channel][tap], the oldest tap first."""
    graph, num_taps = x.graph, divide(weight.size, x.width)
    require(len(weight) == x.width and (bias is None or bias.size == x.width), "convolve", x.width)
    taps = graph.constant(weight.reshape(x.width, num_taps).T)
    state = State((num_taps - 1) * x.width)
    return graph.add(
        "CONVOLVE", x.width, x, taps, None if bias is None else graph.constant(bias), state=state
    )


def scan(
    queries: Value,
    keys: Value,
    values: Value,
    decays: Value,
    rates: Value,
    key_size: int,
    *,
    is_delta: bool = False,
) -> Value:
    """Mamba-2's scan, or the gated delta rule. Each head of values has a decay and a rate."""
    num_heads, graph = decays.width, values.graph
    require((queries.width, rates.width) == (keys.width, num_heads), "scan", keys.width, num_heads)
    divide(num_heads, divide(keys.width, key_size))
    state = State(graph.library.scan_size(num_heads, key_size, divide(values.width, num_heads)))
    inputs = queries, keys, values, decays, rates
    return graph.add(
        "SCAN", values.width, *inputs, state=state, head_size=key_size, is_delta=is_delta
    )
