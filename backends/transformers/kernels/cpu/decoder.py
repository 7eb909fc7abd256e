"""A dense decoder for the compiled step: its description, its weights and its KV cache."""

import mmap
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
from msgspec import Struct

from . import abi
from .abi import Activation, Format
from .library import Array, Kernels, Matrix, address, widen


class Rope(Struct, frozen=True):
    frequencies: tuple[float, ...]
    long_frequencies: tuple[float, ...]
    """What LongRoPE uses for a long sequence. For other kinds of RoPE they are the same."""
    scale: float


class Blueprint(Struct, frozen=True, kw_only=True):
    """All that the step needs to know of a model besides its weights."""

    num_heads: int
    num_kv_heads: int
    head_dim: int
    activation: Activation
    norm_eps: float
    attention_scale: float
    windows: tuple[int, ...]
    """For each layer, how many positions a token sees; 0 is all."""
    layer_ropes: tuple[int, ...]
    """For each layer, an index into `ropes`, or -1 for none."""
    ropes: tuple[Rope, ...]
    rope_switch: int | None = None
    """The length past which a sequence is long, for LongRoPE."""
    token_scale: float = 1.0
    """Multiplies the embeddings of tokens; `input_scale` multiplies a caller's embeddings too."""
    input_scale: float = 1.0
    residual_scale: float = 1.0
    logit_scale: float = 1.0
    attention_softcap: float = 0.0
    logit_softcap: float = 0.0


class Norm(NamedTuple):
    weight: Array
    bias: Array | None = None


Projection = tuple[Matrix, ...]
"""Matrices that read one input. They share their format and their input scale."""


@dataclass(frozen=True, slots=True)
class Weights:
    embedding: Array
    norms: list[dict[str, Norm]]
    """For each layer, by the field names of `abi.Layer`."""
    final_norm: Norm
    projections: list[Projection]
    """Four for each layer (q, k and v; output; gate and up; down), and then the head."""

    @property
    def head(self) -> Matrix:
        return self.projections[-1][0]

    @property
    def num_bytes(self) -> int:
        return sum(matrix.weights.nbytes for group in self.projections for matrix in group)


class Span(NamedTuple):
    """Adjacent tokens of one sequence, of which the last `num_outputs` are read."""

    position: int
    num_tokens: int
    num_outputs: int
    blocks: list[int]
    is_long: bool = False
    window_blocks: list[int] | None = None
    """For the layers that have a window, if they do not use `blocks` too."""


def layer_bytes_per_token(blueprint: Blueprint, format: Format) -> int:
    item = 4 if format == Format.F32 else 2
    return blueprint.num_kv_heads * (blueprint.head_dim + _value_dim(blueprint)) * item


class Decoder:
    def __init__(
        self,
        kernels: Kernels,
        blueprint: Blueprint,
        weights: Weights,
        *,
        cache_format: Format,
        num_blocks: int,
        block_size: int,
        num_window_blocks: int | None = None,
    ) -> None:
        """`block_size` is a multiple of `abi.PAGE`."""
        self.kernels = kernels
        self.blueprint = blueprint
        self.weights = weights
        self.vocab_size, self.hidden_size = weights.head.shape
        num_layers, num_window_blocks = len(blueprint.windows), num_window_blocks or num_blocks
        counts = [num_window_blocks if window else num_blocks for window in blueprint.windows]
        block_bytes = block_size * layer_bytes_per_token(blueprint, cache_format)
        self._cache = _reserve(sum(counts) * block_bytes)
        caches = np.split(self._cache, np.cumsum(counts[:-1], dtype=int) * block_bytes)
        layers = [self._layer(index, cache) for index, cache in enumerate(caches)]
        ropes = blueprint.ropes
        self._frequencies = np.array([[r.frequencies, r.long_frequencies] for r in ropes], "f4")
        self._rope_scales = np.array([rope.scale for rope in ropes], "f4").reshape(-1, 1, 1)
        own = {name for name, *_ in abi.Model._fields_} & set(blueprint.__struct_fields__)
        self._model = abi.Model(
            layers=(abi.Layer * num_layers)(*layers),
            final_norm=_norm(weights.final_norm),
            head=weights.head.struct,
            num_layers=num_layers,
            rotary_dim=2 * self._frequencies.shape[-1],
            kv_format=cache_format,
            num_pages=num_blocks * block_size // abi.PAGE,
            num_window_pages=num_window_blocks * block_size // abi.PAGE,
            block_size=block_size,
            **{name: getattr(blueprint, name) for name in own},
        )

    def embed(self, token_ids: Sequence[int]) -> Array:
        return widen(self.weights.embedding[token_ids]) * self.blueprint.token_scale

    def step(self, embeddings: Array, spans: Sequence[Span], *, wants_logits: bool = True) -> Array:
        """The logits of the spans' outputs, or else their final hidden states."""
        hidden = np.multiply(embeddings, self.blueprint.input_scale, dtype=np.float32, order="C")
        table: list[tuple[int, int, int, int]] = []
        blocks: list[int] = []
        window_blocks: list[int] = []
        positions: list[int] = []
        output_rows: list[int] = []
        for span in spans:
            table.append((len(positions), span.num_tokens, span.position, len(blocks)))
            count = -(-(span.position + span.num_tokens) // self._model.block_size)
            blocks += span.blocks[:count]
            window_blocks += (span.window_blocks or span.blocks)[:count]
            positions += range(span.position, span.position + span.num_tokens)
            output_rows += range(len(positions) - span.num_outputs, len(positions))
        states = np.empty((len(output_rows), self.hidden_size), np.float32)
        logits = np.empty((len(output_rows), self.vocab_size), np.float32) if wants_logits else None
        indices = [np.array(each, np.int32) for each in (table, blocks, output_rows)]
        arrays = [hidden, self._rotations(positions, spans), *indices, states, logits]
        counts = len(positions), len(spans), len(output_rows)
        window_table = np.array(window_blocks, np.int32)
        batch = abi.Batch(*map(address, arrays), *counts, address(window_table))
        self.kernels.step(self._model, batch)
        return states if logits is None else logits

    def _rotations(self, positions: list[int], spans: Sequence[Span]) -> Array | None:
        """The angles are rounded to float32, as transformers rounds them."""
        if not self.blueprint.ropes:
            return None
        kinds = [int(span.is_long) for span in spans for _ in range(span.num_tokens)]
        angles = self._frequencies.take(kinds, axis=1) * np.array(positions, np.float32)[:, None]
        return np.concatenate([np.cos(angles), np.sin(angles)], axis=-1) * self._rope_scales

    def _layer(self, index: int, cache: Array) -> abi.Layer:
        blueprint = self.blueprint
        qkv, (output,), gate_up, (down,) = self.weights.projections[4 * index : 4 * index + 4]
        key_bytes = len(cache) * blueprint.head_dim // (blueprint.head_dim + _value_dim(blueprint))
        return abi.Layer(
            qkv=tuple(matrix.struct for matrix in qkv),
            output=output.struct,
            gate_up=tuple(matrix.struct for matrix in gate_up),
            down=down.struct,
            keys=address(cache),
            values=address(cache[key_bytes:]),
            window=blueprint.windows[index],
            rope=blueprint.layer_ropes[index],
            **{name: _norm(norm) for name, norm in self.weights.norms[index].items()},
        )


def _norm(norm: Norm) -> abi.Norm:
    return abi.Norm(*map(address, norm))


def _value_dim(blueprint: Blueprint) -> int:
    return -(-blueprint.head_dim // 16) * 16


def _reserve(num_bytes: int) -> Array:
    """Memory that costs nothing until it is written.

    Each head of each layer begins at its own place, so huge pages would commit gigabytes at once.
    """
    memory = mmap.mmap(-1, num_bytes, mmap.MAP_PRIVATE)
    if hasattr(mmap, "MADV_NOHUGEPAGE") and Path("/sys/kernel/mm/transparent_hugepage").exists():
        memory.madvise(mmap.MADV_NOHUGEPAGE)
    return np.frombuffer(memory, np.uint8)
