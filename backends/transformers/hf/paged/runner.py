"""Runs all of a step's chunks in one forward pass, over the paged KV cache and the states."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import partial
from itertools import accumulate, groupby
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel

from ...batch.inputs import media_rows, rope_positions
from ...batch.sequence import Chunk
from ..lora import LoraAdapters
from ..runner import TorchRunner
from .attention import PagedBatch, Reader, attending
from .chunk_reader import ChunkReader
from .kv_cache import KVCache
from .recurrent import StateCache, StateGroup


@dataclass(frozen=True, slots=True)
class AttentionKernel:
    reader: Callable[[KVCache, list[Chunk]], Reader]
    """Makes one reader for many chunks."""
    max_tokens: int = 1
    """The longest chunk that it takes."""

    def takes(self, chunk: Chunk) -> bool:
        """No kernel lets an image's tokens see later ones."""
        spans = chunk.sequence.media.spans if chunk.sequence.media and len(chunk) > 1 else ()
        has_span = any(chunk.start < span.stop <= chunk.end for span in spans)
        return len(chunk) <= self.max_tokens and not has_span


class PagedRunner(TorchRunner):
    runtime = "paged"

    def __init__(
        self,
        model: PreTrainedModel,
        adapters: LoraAdapters,
        cache: KVCache,
        states: StateCache | None = None,
        kernel: AttentionKernel | None = None,
        num_logits: int | None = None,
    ) -> None:
        super().__init__(model, adapters, num_logits)
        self.cache = cache
        self.states = states
        self.takes_drafts = states is None
        self.kernel = kernel

    def batches(self, chunks: list[Chunk]) -> list[list[Chunk]]:
        # Recurrent layers take the chunks apart, so their rows cannot be told by adapter.
        if self.adapters.can_mix and self.states is None:
            return [sorted(chunks, key=lambda chunk: (len(chunk) > 1, _adapter_name(chunk)))]
        ordered = sorted(chunks, key=lambda chunk: (_adapter_name(chunk), len(chunk) > 1))
        return [list(batch) for _, batch in groupby(ordered, _adapter_name)]

    def run(self, chunks: list[Chunk]) -> list[Tensor]:
        ends = list(accumulate(map(len, chunks)))
        counts = [0 if chunk.is_pooled else chunk.num_outputs for chunk in chunks]
        rows = [row for end, n in zip(ends, counts, strict=True) for row in range(end - n, end)]
        batch = self._batch(chunks)
        inputs = self._inputs(chunks, batch.positions)
        with (
            self._with_media(chunks),
            attending(batch),
            self.adapters.applied(chunks),
            self.recording_hidden_states(any(chunk.is_pooled for chunk in chunks)) as hidden,
        ):
            logits = self._logits(inputs, self._tensor(rows or [0]))
        return [
            hidden[0][end - chunk.num_outputs : end] if chunk.is_pooled else part
            for chunk, end, part in zip(
                chunks, ends, logits[: len(rows)].split(counts), strict=True
            )
        ]

    def _with_media(self, chunks: list[Chunk]) -> AbstractContextManager[object]:
        """Within this, the decoder gets the media's encodings in place of their embeddings."""
        if (found := media_rows(chunks)) is None:
            return nullcontext()
        rows, encoding = found

        def merge(_: object, args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
            embeddings = kwargs["inputs_embeds"]
            inputs, *deeper = torch.from_numpy(encoding).to(embeddings)
            embeddings[0, rows] = inputs
            if deeper:
                is_media = embeddings.new_zeros(embeddings.shape[:2], dtype=torch.bool)
                is_media[0, rows] = True
                kwargs |= {"visual_pos_masks": is_media, "deepstack_visual_embeds": deeper}
            return args, kwargs

        return self.model.get_decoder().register_forward_pre_hook(merge, with_kwargs=True)

    def _logits(self, inputs: dict[str, Any], rows: Tensor) -> Tensor:
        if "logits_to_keep" in self.parameters:
            return self.model(**inputs, use_cache=False, logits_to_keep=rows).logits[0]
        return self.model(**inputs, use_cache=False).logits[0, rows]

    def _inputs(self, chunks: list[Chunk], positions: Tensor) -> dict[str, Any]:
        ids = self._tensor([token for chunk in chunks for token in chunk.token_ids])
        on_axes = [rope_positions(chunk) for chunk in chunks]
        if num_axes := max((len(each[0]) for each in on_axes if each), default=0):
            rows = [
                row
                for chunk, own in zip(chunks, on_axes, strict=True)
                for row in own or ([at] * num_axes for at in range(chunk.start, chunk.end))
            ]
            positions = self._tensor(rows).T
        inputs = {"position_ids": positions.unsqueeze(-2)}
        given = [_given_embeddings(chunk) for chunk in chunks]
        if all(rows is None for rows in given):
            return inputs | {"input_ids": ids[None]}
        embeddings = self.model.get_input_embeddings()(ids)
        for part, rows in zip(embeddings.split([*map(len, chunks)]), given, strict=True):
            if rows is not None:
                part[: len(rows)] = rows
        return inputs | {"inputs_embeds": embeddings[None]}

    def _batch(self, chunks: list[Chunk]) -> PagedBatch:
        cache = self.cache
        batch = PagedBatch(
            cache=cache,
            slots={kind: self._slots(chunks, is_sliding=kind) for kind in cache.kinds},
            readers=[],
            positions=self._tensor([at for c in chunks for at in range(c.start, c.end)]),
            states=self.states,
        )
        if self.rope_switch:
            batch.is_long = self._tensor([c.sequence.is_long for c in chunks for _ in c.token_ids])
        for is_single, run in groupby(chunks, lambda chunk: len(chunk) == 1):
            adjacent = list(run)
            batch.readers += self._readers(adjacent)
            if self.states:
                groups = [adjacent] if is_single else [[chunk] for chunk in adjacent]
                batch.state_groups += map(self._state_group, groups)
        return batch

    def _readers(self, chunks: list[Chunk]) -> Iterator[Reader]:
        kernel = self.kernel
        for is_taken, run in groupby(chunks, lambda chunk: kernel and kernel.takes(chunk)):
            if kernel and is_taken:
                yield kernel.reader(self.cache, list(run))
            else:
                yield from (ChunkReader(self.cache, chunk) for chunk in run)

    def _state_group(self, chunks: list[Chunk]) -> StateGroup:
        slots = self._tensor([self.state_slots(chunk) for chunk in chunks])
        return StateGroup(sum(map(len, chunks)), *slots.T.contiguous())

    def state_slots(self, chunk: Chunk) -> tuple[int, int]:
        """The slot of recurrent state that the chunk reads, and the one that it writes."""
        source, target = chunk.sequence.state, chunk.sequence.next_state
        if self.states is None or target is None:
            return 0, 0
        return self.states.empty_slot if source is None else source, target

    def _slots(self, chunks: list[Chunk], *, is_sliding: bool) -> Tensor:
        slots = partial(self.cache.slots, is_sliding=is_sliding)
        return self._tensor([slot for c in chunks for slot in slots(c.sequence, c.start, c.end)])

    def _tensor(self, values: list[Any]) -> Tensor:
        return torch.tensor(values, device=self.device)


def _given_embeddings(chunk: Chunk) -> Tensor | None:
    embeddings = chunk.sequence.embeddings
    if embeddings is None or chunk.start >= len(embeddings):
        return None
    return torch.as_tensor(embeddings[chunk.start : chunk.end])


def _adapter_name(chunk: Chunk) -> str:
    return chunk.sequence.adapter or ""
