"""A graph in the kernels' own structs, with its caches. One call into C runs a step."""

import contextlib
import mmap
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

import numpy as np

from ..batch.cache_spec import CacheSpec
from ..weights.tensor import Array, Format
from .library import Kernels, c_matrices, ffi, pointer
from .ops.graph import Graph, Op, Span, Tokens, Value
from .ops.sequence import Cache, State
from .planning import plan

PAGE = 16
LINE = 64


@dataclass(frozen=True, slots=True)
class Memory:
    """How much a program keeps of its sequences. `block_size` is a multiple of `PAGE`."""

    cache_format: Format
    block_size: int
    num_blocks: int
    num_window_blocks: int
    num_states: int


def cache_spec(graph: Graph, format: Format) -> CacheSpec:
    caches = {op.fields["cache"] for op in graph.ops if op.kind == "CACHE"}
    sizes = {cache: _page_bytes(graph, cache, format) // PAGE for cache in caches}
    return CacheSpec(
        per_token=sum(size for cache, size in sizes.items() if not cache.window),
        per_window_token=sum(size for cache, size in sizes.items() if cache.window),
        window=max((cache.window for cache in caches), default=0),
        per_state=sum(4 * op.fields["state"].size for op in graph.ops if "state" in op.fields),
    )


class Program:
    def __init__(self, graph: Graph, kernels: Kernels, memory: Memory) -> None:
        self.graph = graph
        self.kernels = kernels
        self.plan = plan(graph)
        self._memory = memory
        self.reserved: list[Array] = []
        """The caches' and the states' memory."""
        self._structs: dict[object, Any] = {}
        """What the ops point to, which must live as long as they do."""
        self._addresses = [0] * len(self.plan.widths)
        self._ops = ffi.new("Op[]", [self._lower(op) for op in self.plan.ops])
        self._buffers = np.array(self._addresses, np.uintp)
        self._arena = mmap.mmap(-1, LINE)
        self._slots: list[Array] = []
        self._shape = 0, 0
        """The rows and the outputs for which the slots are cut."""

    def run(self, spans: Sequence[Span], output: str, costs: Any = ffi.NULL) -> Array:
        """That output's rows, for the spans' output tokens. `costs` is a `Cost` for each op."""
        tokens, table, blocks, window_blocks, output_rows = Tokens(spans), [], [], [], []
        for span, row in zip(spans, tokens.first_rows, strict=False):
            length, state = len(span.token_ids), -1 if span.state is None else span.state
            table.append((row, length, span.position, len(blocks), state, span.next_state or 0))
            count = -(-(span.position + length) // self._memory.block_size)
            blocks += span.blocks[:count]
            window_blocks += (span.window_blocks or span.blocks)[:count]
            end = row + length - span.num_unread
            output_rows += range(end - span.num_outputs, end)
        num_rows, num_outputs = len(tokens.ids), len(output_rows)
        if self._shape != (num_rows, num_outputs):
            self._place_buffers(num_rows, num_outputs)
        # The output outlives the step, so it gets memory of its own.
        result, slots, buffers = self.graph.outputs[output][0], self._slots[:], self._buffers.copy()
        own = self.plan.slots[result.buffer]
        slots[own] = np.empty_like(slots[own])
        buffers[own] = slots[own].ctypes.data
        for value, compute in self.graph.inputs.values():
            slots[self.plan.slots[value.buffer]][:] = compute(tokens)
        arrays = [ffi.from_buffer("float *[]", buffers), ffi.new("Span[]", table)]
        arrays += [ffi.new("int32_t[]", each) for each in (blocks, window_blocks, output_rows)]
        batch = ffi.new("Batch *", (*arrays, num_rows, len(spans), num_outputs, costs))
        self.kernels.step(self._ops, self.plan.ends[output], batch)
        return slots[own][:num_outputs, result.column : result.column + result.width]

    def _place_buffers(self, num_rows: int, num_outputs: int) -> None:
        """Cut the slots from the arena, which grows to the largest step."""
        shapes = [
            (num_rows if slot < self.plan.num_early else num_outputs, width)
            for slot, width in enumerate(self.plan.widths)
        ]
        sizes = (-(-4 * height * width // LINE) * LINE for height, width in shapes)
        *starts, end = accumulate(sizes, initial=0)
        if end > len(self._arena):
            self._arena = mmap.mmap(-1, 2 * end, mmap.MAP_PRIVATE)
        pairs = zip(shapes, starts, strict=True)
        self._slots = [np.ndarray(shape, np.float32, self._arena, start) for shape, start in pairs]
        self._buffers[: len(starts)] = np.add(starts, self._slots[0].ctypes.data)
        self._shape = num_rows, num_outputs

    def _lower(self, op: Op) -> dict[str, Any]:
        fields = op.fields | {"kind": getattr(self.kernels.library, op.kind)}
        fields |= {"output": self._view(op.output), "inputs": list(map(self._view, op.inputs))}
        if name := fields.get("function"):
            fields["function"] = getattr(self.kernels.library, name)
        if matrices := fields.get("matrices"):
            fields["matrices"] = self._structs[id(op)] = c_matrices(matrices)
        if cache := fields.get("cache"):
            fields["cache"] = self._structs.get(cache) or self._reserve_cache(cache)
        if state := fields.get("state"):
            fields["state"] = self._reserve_state(state)
        return fields

    def _view(self, value: Value | None) -> tuple[int, ...]:
        if value is None:
            return ()
        if (constant := value.buffer.constant) is None:
            return self.plan.slots[value.buffer], value.column, value.width, value.buffer.width
        self._addresses.append(constant.ctypes.data)
        return len(self._addresses) - 1, value.column, value.width, 0

    def _reserve_cache(self, cache: Cache) -> Any:
        memory, format = self._memory, self._memory.cache_format
        num_blocks = memory.num_window_blocks if cache.window else memory.num_blocks
        num_pages = num_blocks * memory.block_size // PAGE
        pages = self._reserve(num_pages * _page_bytes(self.graph, cache, format))
        sizes = cache.num_heads, cache.key_size, cache.value_size, num_pages, memory.block_size
        self._structs[cache] = ffi.new("Cache *", (pages, format, *sizes, bool(cache.window)))
        return self._structs[cache]

    def _reserve_state(self, state: State) -> Any:
        slots = self._reserve(4 * state.size * self._memory.num_states)
        self._structs[state] = ffi.new("State *", (slots, state.size))
        return self._structs[state]

    def _reserve(self, num_bytes: int) -> Any:
        """Memory that costs nothing until it is written.

        Each head of each layer begins at its own place, so huge pages would commit gigabytes.
        """
        memory = mmap.mmap(-1, max(num_bytes, 1), mmap.MAP_PRIVATE)
        with contextlib.suppress(AttributeError, OSError):
            memory.madvise(mmap.MADV_NOHUGEPAGE)
        self.reserved.append(np.frombuffer(memory, np.uint8))
        return pointer(self.reserved[-1])


def _page_bytes(graph: Graph, cache: Cache, format: Format) -> int:
    return cache.num_heads * graph.library.page_size(format, cache.key_size, cache.value_size)
