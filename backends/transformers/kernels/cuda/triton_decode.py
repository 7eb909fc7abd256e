"""Decode attention on a GPU: a Triton kernel that follows block tables through the cache.

Each program reads one share of one sequence's keys, for all the query heads that use them. The
shares keep a GPU busy when sequences are few and long; a second kernel joins them.
"""

# Triton reads a kernel's annotations as its own types, and checks its body itself.
# ruff: noqa: ANN001, ANN202
# pyright: reportArgumentType=false, reportIndexIssue=false, reportOperatorIssue=false

from typing import Self

import torch
import triton
import triton.language as tl
from torch import Tensor

from ...run.kv_cache import KVCache, Layer
from ...schedule.sequence import Chunk

TARGET_PROGRAMS = 256
MAX_SHARES = 16
MIN_DOT_SIZE = 16
TILE_BYTES = 16 << 10
"""Of keys read at once. Several such tiles must fit in a multiprocessor's shared memory."""


class TritonDecode:
    def __init__(self, cache: KVCache, block_tables: dict[bool, Tensor], lengths: Tensor) -> None:
        """`block_tables` are by `is_sliding`."""
        self.num_tokens = len(lengths)
        self._cache = cache
        self._block_tables = block_tables
        self._lengths = lengths

    @classmethod
    def for_chunks(cls, cache: KVCache, chunks: list[Chunk]) -> Self:
        lengths = torch.tensor([chunk.end for chunk in chunks], device=cache.device)
        tables = {kind: block_tables(chunks, is_sliding=kind) for kind in cache.kinds}
        return cls(cache, {kind: each.to(cache.device) for kind, each in tables.items()}, lengths)

    def __call__(self, query: Tensor, layer: Layer) -> Tensor:
        spec, count = layer.spec, self.num_tokens
        query, tables = query.transpose(1, 2).contiguous(), self._block_tables[spec.is_sliding]
        wanted = triton.cdiv(TARGET_PROGRAMS, count * spec.num_kv_heads)
        shares = min(triton.next_power_of_2(wanted), MAX_SHARES)
        group = spec.num_heads // spec.num_kv_heads
        padded_dim = max(triton.next_power_of_2(spec.head_dim), MIN_DOT_SIZE)
        parts = query.new_empty(count, spec.num_heads, shares, spec.head_dim, dtype=torch.float32)
        log_sums = parts.new_empty(count, spec.num_heads, shares)
        _attend_share[count, spec.num_kv_heads, shares](
            *(query, layer.keys, layer.values, tables, self._lengths, parts, log_sums),
            *(spec.scale, layer.num_slots, tables.stride(0)),
            WINDOW=spec.window or 0,
            IS_CHUNKED=spec.is_chunked,
            SOFTCAP=spec.softcap or 0,
            BLOCK=self._cache.block_size,
            GROUP=group,
            PADDED_GROUP=max(triton.next_power_of_2(group), MIN_DOT_SIZE),
            DIM=spec.head_dim,
            PADDED_DIM=padded_dim,
            TILE=min(max(TILE_BYTES // (padded_dim * spec.dtype.itemsize), MIN_DOT_SIZE), 64),
            num_stages=2,  # pyright: ignore[reportCallIssue]
        )
        output = torch.empty_like(query)
        _join_shares[(count * spec.num_heads,)](
            *(parts, log_sums, spec.sinks, output, spec.num_heads),
            SHARES=shares,
            DIM=spec.head_dim,
            PADDED_DIM=padded_dim,
        )
        return output


def block_tables(chunks: list[Chunk], *, is_sliding: bool) -> Tensor:
    lists = [chunk.sequence.block_table(is_sliding=is_sliding) for chunk in chunks]
    tables = torch.zeros(len(lists), max(map(len, lists)), dtype=torch.int32)
    for row, blocks in zip(tables.numpy(), lists, strict=True):
        row[: len(blocks)] = blocks
    return tables


@triton.jit(do_not_specialize=["num_slots", "table_stride"])
def _attend_share(
    queries,
    keys,
    values,
    tables,
    lengths,
    parts,
    log_sums,
    scale,
    num_slots,
    table_stride,
    WINDOW: tl.constexpr,
    IS_CHUNKED: tl.constexpr,
    SOFTCAP: tl.constexpr,
    BLOCK: tl.constexpr,
    GROUP: tl.constexpr,
    PADDED_GROUP: tl.constexpr,
    DIM: tl.constexpr,
    PADDED_DIM: tl.constexpr,
    TILE: tl.constexpr,
):
    sequence, kv_head, share = tl.program_id(0), tl.program_id(1), tl.program_id(2)
    length = tl.load(lengths + sequence).to(tl.int32)
    first = tl.maximum(length - WINDOW, 0) if WINDOW else length * 0
    if IS_CHUNKED:
        first = (length - 1) // WINDOW * WINDOW
    span = tl.cdiv(length - first, tl.num_programs(2))
    start = first + share * span
    end = tl.minimum(start + span, length)

    members, dims = tl.arange(0, PADDED_GROUP), tl.arange(0, PADDED_DIM)
    heads = (sequence * tl.num_programs(1) + kv_head) * GROUP + members
    is_real = (members < GROUP)[:, None] & (dims < DIM)[None, :]
    query = tl.load(queries + heads[:, None] * DIM + dims[None, :], mask=is_real, other=0.0)

    best = tl.full([PADDED_GROUP], float("-inf"), tl.float32)
    total = tl.zeros([PADDED_GROUP], tl.float32)
    output = tl.zeros([PADDED_GROUP, PADDED_DIM], tl.float32)
    for tile in range(start, end, TILE):
        positions = tile + tl.arange(0, TILE)
        is_seen = positions < end
        blocks = tl.load(tables + sequence * table_stride + positions // BLOCK, is_seen, other=0)
        slots = kv_head.to(tl.int64) * num_slots + blocks * BLOCK + positions % BLOCK
        offsets = slots[:, None] * DIM + dims[None, :]
        is_read = is_seen[:, None] & (dims < DIM)[None, :]
        key = tl.load(keys + offsets, mask=is_read, other=0.0)
        value = tl.load(values + offsets, mask=is_read, other=0.0)
        scores = tl.dot(query, tl.trans(key), input_precision="ieee") * scale
        if SOFTCAP:  # Triton has no portable tanh.
            scores = SOFTCAP * (1 - 2 / (1 + tl.exp(tl.minimum(2 * scores / SOFTCAP, 80.0))))
        scores = tl.where(is_seen[None, :], scores, float("-inf"))
        new_best = tl.maximum(best, tl.max(scores, 1))
        decay, weights = tl.exp(best - new_best), tl.exp(scores - new_best[:, None])
        gained = tl.dot(weights.to(value.dtype), value, input_precision="ieee")
        output = output * decay[:, None] + gained
        total = total * decay + tl.sum(weights, 1)
        best = new_best

    # An empty share has a total of 0 and a best of -inf, so it weighs nothing in the join.
    total = tl.maximum(total, 1.0)
    rows = heads * tl.num_programs(2) + share
    tl.store(parts + rows[:, None] * DIM + dims[None, :], output / total[:, None], mask=is_real)
    tl.store(log_sums + rows, best + tl.log(total), mask=members < GROUP)


@triton.jit
def _join_shares(
    parts,
    log_sums,
    sinks,
    outputs,
    num_heads,
    SHARES: tl.constexpr,
    DIM: tl.constexpr,
    PADDED_DIM: tl.constexpr,
):
    head = tl.program_id(0)
    rows, dims = head * SHARES + tl.arange(0, SHARES), tl.arange(0, PADDED_DIM)
    log_sum = tl.load(log_sums + rows)
    best = tl.max(log_sum, 0)
    weights = tl.exp(log_sum - best)
    total = tl.sum(weights, 0)
    if sinks is not None:
        total += tl.exp(tl.load(sinks + head % num_heads).to(tl.float32) - best)
    part = tl.load(parts + rows[:, None] * DIM + dims[None, :], (dims < DIM)[None, :], other=0.0)
    output = tl.sum(part * weights[:, None], 0) / total
    tl.store(outputs + head * DIM + dims, output.to(outputs.dtype.element_ty), mask=dims < DIM)
