"""Attention on a GPU: a Triton kernel that follows block tables through the cache.

One launch serves many chunks. A chunk has a row for each pair of a token and a query head of one
KV head, so that heads which share keys read them once. Each program takes a tile of those rows and
one share of their keys. The shares keep a GPU busy when rows are few; a second kernel joins them.

`hf/paged/chunk_reader.py` is the reference.
"""

# Triton reads a kernel's annotations as its own types, and checks its body itself.
# ruff: noqa: ANN001, ANN202
# pyright: reportArgumentType=false, reportIndexIssue=false, reportOperatorIssue=false

import sys
from itertools import accumulate
from typing import Self

import torch
import triton
import triton.language as tl
from torch import Tensor

from ...batch.sequence import Chunk
from ..paged.kv_cache import KVCache, LayerCache

TARGET_PROGRAMS = 512
MAX_SHARES = 32
MIN_DOT_SIZE = 16
TILE_BYTES = 16 << 10
"""Of keys read at once. Several such tiles must fit in a multiprocessor's shared memory."""
STAGES = 2
SHORT_CHUNK = 16
"""Chunks of up to this many tokens, such as drafts, are read in small tiles of rows."""


class TritonAttention:
    def __init__(
        self,
        cache: KVCache,
        block_tables: dict[bool, Tensor],
        lengths: Tensor,
        offsets: Tensor,
        sizes: list[int],
    ) -> None:
        """`block_tables` are by `is_sliding`. For each chunk there is the length of its sequence
        with it, the offset of its tokens (and a last one for their end), and their number."""
        self.num_tokens = sum(sizes)
        self._cache = cache
        self._block_tables = block_tables
        self._lengths = lengths
        self._offsets = offsets
        self._longest = max(sizes)

    @classmethod
    def for_chunks(cls, cache: KVCache, chunks: list[Chunk]) -> Self:
        sizes = [len(chunk) for chunk in chunks]
        lengths = torch.tensor([chunk.end for chunk in chunks], device=cache.device)
        offsets = torch.tensor([0, *accumulate(sizes)], device=cache.device)
        tables = {k: block_tables(chunks, is_sliding=k).to(cache.device) for k in cache.kinds}
        return cls(cache, tables, lengths, offsets, sizes)

    def __call__(self, query: Tensor, layer: LayerCache) -> Tensor:
        spec, tables = layer.spec, self._block_tables[layer.spec.is_sliding]
        group = spec.num_heads // spec.num_kv_heads
        padded_dim = max(triton.next_power_of_2(spec.head_dim), MIN_DOT_SIZE)
        tile = min(max(TILE_BYTES // (padded_dim * spec.dtype.itemsize), MIN_DOT_SIZE), 64)
        rows = tile if self._longest > SHORT_CHUNK else MIN_DOT_SIZE
        busy = triton.cdiv(self.num_tokens * group, rows) * spec.num_kv_heads
        busy = max(busy, len(tables) * spec.num_kv_heads)
        shares = min(max(TARGET_PROGRAMS // busy, 1), MAX_SHARES)
        num_tiles, num_heads = triton.cdiv(self._longest * group, rows), spec.num_heads
        output = query.new_empty(1, self.num_tokens, num_heads, spec.head_dim)
        num_parts = self.num_tokens * num_heads * shares if shares > 1 else 1
        parts = query.new_empty(num_parts, spec.head_dim, dtype=torch.float32)
        log_sums = parts.new_empty(num_parts)
        _attend_share[num_tiles * shares, spec.num_kv_heads, len(tables)](
            *(query, layer.keys, layer.values, spec.sinks, output, parts, log_sums),
            *(tables, self._lengths, self._offsets, *query.stride()[1:]),
            *(spec.scale, layer.num_slots, tables.stride(0), shares),
            WINDOW=spec.window or 0,
            IS_CHUNKED=spec.is_chunked,
            SOFTCAP=spec.softcap or 0,
            BLOCK=self._cache.block_size,
            GROUP=group,
            DIM=spec.head_dim,
            PADDED_DIM=padded_dim,
            ROWS=rows,
            TILE=tile,
            num_stages=STAGES,  # pyright: ignore[reportCallIssue]
        )
        if shares > 1:
            _join_shares[(self.num_tokens * num_heads,)](
                parts, log_sums, output, shares, MAX_SHARES, spec.head_dim, padded_dim
            )
        return output


def longest_chunk(device: torch.device, dtype: torch.dtype) -> int:
    """The most tokens for which the kernel should be used.

    Triton has no matrix instructions for float32, or for any dtype before Ampere.
    """
    is_fast = dtype != torch.float32 and torch.cuda.get_device_capability(device)[0] >= 8
    return sys.maxsize if is_fast else SHORT_CHUNK


def block_tables(chunks: list[Chunk], *, is_sliding: bool) -> Tensor:
    lists = [chunk.sequence.block_table(is_sliding=is_sliding) for chunk in chunks]
    tables = torch.zeros(len(lists), max(map(len, lists)), dtype=torch.int32)
    for row, blocks in zip(tables.numpy(), lists, strict=True):
        row[: len(blocks)] = blocks
    return tables


# A value that varies between steps must not make Triton compile the kernel again.
@triton.jit(do_not_specialize=["lengths", "num_slots", "table_stride", "num_shares"])
def _attend_share(
    queries,
    keys,
    values,
    sinks,
    outputs,
    parts,
    log_sums,
    tables,
    lengths,
    offsets,
    head_stride,
    token_stride,
    dim_stride,
    scale,
    num_slots,
    table_stride,
    num_shares,
    WINDOW: tl.constexpr,
    IS_CHUNKED: tl.constexpr,
    SOFTCAP: tl.constexpr,
    BLOCK: tl.constexpr,
    GROUP: tl.constexpr,
    DIM: tl.constexpr,
    PADDED_DIM: tl.constexpr,
    ROWS: tl.constexpr,
    TILE: tl.constexpr,
):
    # Later rows see more keys, so they start first.
    index = tl.num_programs(0) - 1 - tl.program_id(0)
    first_row, share = index // num_shares * ROWS, index % num_shares
    kv_head, chunk = tl.program_id(1), tl.program_id(2)
    offset = tl.load(offsets + chunk)
    size = (tl.load(offsets + chunk + 1) - offset).to(tl.int32)
    if first_row >= size * GROUP:
        return

    rows, dims = first_row + tl.arange(0, ROWS), tl.arange(0, PADDED_DIM)
    is_row, is_dim = rows < size * GROUP, (dims < DIM)[None, :]
    tokens, heads = tl.minimum(rows // GROUP, size - 1), kv_head * GROUP + rows % GROUP
    at = (offset + tokens) * token_stride + heads * head_stride
    query = tl.load(queries + at[:, None] + dims[None, :] * dim_stride, is_dim, other=0.0)

    lasts = tl.load(lengths + chunk).to(tl.int32) - size + tokens
    firsts = tl.maximum(lasts + 1 - WINDOW, 0) if WINDOW else lasts * 0
    if IS_CHUNKED:
        firsts = lasts // WINDOW * WINDOW
    first, stop = tl.min(firsts, 0), tl.max(lasts, 0) + 1
    span = tl.cdiv(stop - first, num_shares * TILE) * TILE
    start = first + share * span
    end = tl.minimum(start + span, stop)

    # The best score starts finite, since a row may see none of a tile's keys.
    best = tl.full([ROWS], -1e30, tl.float32)
    total = tl.zeros([ROWS], tl.float32)
    if sinks is not None:  # A sink is a key without a value, which the first share counts.
        best = tl.where(share == 0, tl.load(sinks + heads).to(tl.float32), best)
        total = tl.where(share == 0, total + 1, total)
    output = tl.zeros([ROWS, PADDED_DIM], tl.float32)
    for tile in range(start, end, TILE):
        positions = tile + tl.arange(0, TILE)
        is_key = positions < end
        blocks = tl.load(tables + chunk * table_stride + positions // BLOCK, is_key, other=0)
        slots = kv_head.to(tl.int64) * num_slots + blocks * BLOCK + positions % BLOCK
        cells = slots[:, None] * DIM + dims[None, :]
        key = tl.load(keys + cells, is_key[:, None] & is_dim, other=0.0)
        value = tl.load(values + cells, is_key[:, None] & is_dim, other=0.0)
        scores = tl.dot(query, tl.trans(key), input_precision="ieee") * scale
        if SOFTCAP > 0:  # Triton has no portable tanh.
            scores = SOFTCAP * (1 - 2 / (1 + tl.exp(tl.minimum(2 * scores / SOFTCAP, 80.0))))
        is_seen = positions[None, :] <= lasts[:, None]
        if WINDOW:
            is_seen &= positions[None, :] >= firsts[:, None]
        scores = tl.where(is_seen, scores, float("-inf"))
        new_best = tl.maximum(best, tl.max(scores, 1))
        decay, weights = tl.exp(best - new_best), tl.exp(scores - new_best[:, None])
        output *= decay[:, None]
        output = tl.dot(weights.to(value.dtype), value, output, input_precision="ieee")
        total = total * decay + tl.sum(weights, 1)
        best = new_best

    # An empty share has a total of 0 and the lowest best, so it weighs nothing in the join.
    total = tl.maximum(total, 1.0)
    output /= total[:, None]
    at = (offset + tokens) * (tl.num_programs(1) * GROUP) + heads
    if num_shares == 1:
        narrowed = output.to(outputs.dtype.element_ty)
        tl.store(outputs + at[:, None] * DIM + dims[None, :], narrowed, is_row[:, None] & is_dim)
    else:
        at = at * num_shares + share
        tl.store(parts + at[:, None] * DIM + dims[None, :], output, is_row[:, None] & is_dim)
        tl.store(log_sums + at, best + tl.log(total), is_row)


@triton.jit(do_not_specialize=["num_shares"])
def _join_shares(
    parts,
    log_sums,
    outputs,
    num_shares,
    MAX_SHARES: tl.constexpr,
    DIM: tl.constexpr,
    PADDED_DIM: tl.constexpr,
):
    head, shares, dims = tl.program_id(0), tl.arange(0, MAX_SHARES), tl.arange(0, PADDED_DIM)
    rows, is_share = head * num_shares + shares, shares < num_shares
    log_sum = tl.load(log_sums + rows, is_share, other=float("-inf"))
    weights = tl.exp(log_sum - tl.max(log_sum, 0))
    is_part = is_share[:, None] & (dims < DIM)[None, :]
    part = tl.load(parts + rows[:, None] * DIM + dims[None, :], is_part, other=0.0)
    output = tl.sum(part * weights[:, None], 0) / tl.sum(weights, 0)
    tl.store(outputs + head * DIM + dims, output.to(outputs.dtype.element_ty), dims < DIM)
