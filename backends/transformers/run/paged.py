"""Runs all of a step's chunks in one forward pass, over the paged KV cache."""

import logging
from collections.abc import Callable
from itertools import accumulate, groupby
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from transformers import PreTrainedModel

from ..schedule.sequence import Chunk
from .attention import Batch, ChunkReader, KVCache, Reader, attending
from .lora import Adapters
from .media import embed_media
from .torch_runner import TorchRunner

if TYPE_CHECKING:
    from .graphs import Capture, DecodeGraphs

log = logging.getLogger(__name__)

DecodeKernel = Callable[[KVCache, list[Chunk]], Reader]
"""Makes one reader for many chunks of one token each."""


class PagedRunner(TorchRunner):
    def __init__(
        self,
        model: PreTrainedModel,
        adapters: Adapters,
        cache: KVCache,
        decode_kernel: DecodeKernel | None = None,
    ) -> None:
        super().__init__(model, adapters)
        self.cache = cache
        self.decode_kernel = decode_kernel
        self.graphs: DecodeGraphs | None = None

    def capture_graphs(self, capture: "Capture", max_num_seqs: int, context_length: int) -> None:
        from .graphs import DecodeGraphs

        try:
            self.graphs = DecodeGraphs(
                self.model, self.cache, capture, max_num_seqs, context_length
            )
        except RuntimeError as error:
            log.warning(
                "decoding without CUDA graphs, since this model's capture failed: %s", error
            )

    def batches(self, chunks: list[Chunk]) -> list[list[Chunk]]:
        if self.adapters.can_mix:
            return [sorted(chunks, key=lambda chunk: (len(chunk) > 1, _adapter_name(chunk)))]
        ordered = sorted(chunks, key=lambda chunk: (_adapter_name(chunk), len(chunk) > 1))
        return [list(batch) for _, batch in groupby(ordered, _adapter_name)]

    def run(self, chunks: list[Chunk]) -> list[Tensor]:
        if self.graphs and self.graphs.can_run(chunks):
            return list(self.graphs.run(chunks).split(1))
        ends = list(accumulate(map(len, chunks)))
        counts = [0 if chunk.is_pooled else chunk.num_outputs for chunk in chunks]
        rows = [row for end, n in zip(ends, counts, strict=True) for row in range(end - n, end)]
        inputs = self._inputs(chunks)
        with (
            attending(self._batch(chunks)),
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

    def _logits(self, inputs: dict[str, Any], rows: Tensor) -> Tensor:
        if "logits_to_keep" in self.parameters:
            return self.model(**inputs, use_cache=False, logits_to_keep=rows).logits[0]
        return self.model(**inputs, use_cache=False).logits[0, rows]

    def _inputs(self, chunks: list[Chunk]) -> dict[str, Any]:
        ids = self._tensor([token for chunk in chunks for token in chunk.token_ids])
        positions = self._tensor([p for chunk in chunks for p in range(chunk.start, chunk.end)])
        given = [self._given_embeddings(chunk) for chunk in chunks]
        if all(rows is None for rows in given):
            return {"input_ids": ids[None], "position_ids": positions[None]}
        embeddings = self.model.get_input_embeddings()(ids)
        for part, rows in zip(embeddings.split([*map(len, chunks)]), given, strict=True):
            if rows is not None:
                part[: len(rows)] = rows
        return {"inputs_embeds": embeddings[None], "position_ids": positions[None]}

    def _given_embeddings(self, chunk: Chunk) -> Tensor | None:
        sequence, media = chunk.sequence, chunk.sequence.media
        # Media that the prefix cache already covers is never encoded.
        if media and sequence.embeddings is None and chunk.start < media.end:
            with self.adapters.applied([chunk]):
                sequence.embeddings = embed_media(self.model, media)
        if sequence.embeddings is None or chunk.start >= len(sequence.embeddings):
            return None
        return torch.as_tensor(sequence.embeddings[chunk.start : chunk.end])

    def _batch(self, chunks: list[Chunk]) -> Batch:
        cache = self.cache
        slots = [
            slot
            for chunk in chunks
            for slot in cache.slots(chunk.sequence.blocks, chunk.start, chunk.end)
        ]
        readers: list[Reader] = []
        for is_single, group in groupby(chunks, lambda chunk: len(chunk) == 1):
            if is_single and self.decode_kernel:
                readers.append(self.decode_kernel(cache, list(group)))
            else:
                readers.extend(ChunkReader(cache, chunk) for chunk in group)
        return Batch(cache, self._tensor(slots), readers)

    def _tensor(self, values: list[int]) -> Tensor:
        return torch.tensor(values, device=self.device)


def _adapter_name(chunk: Chunk) -> str:
    return chunk.sequence.adapter or ""
