"""Runs a step's chunks in one call of the compiled CPU step."""

from itertools import accumulate

import numpy as np

from ..kernels.cpu.decoder import Decoder, Span
from ..kernels.cpu.library import Array
from ..sample import host
from ..schedule.sequence import Chunk
from .runner import Runner


class CompiledRunner(Runner):
    def __init__(self, decoder: Decoder, dtype_name: str) -> None:
        self.decoder = decoder
        self.sampler = host
        self.device_name, self.dtype_name = "cpu", dtype_name
        self.vocab_size, self.hidden_size = decoder.vocab_size, decoder.hidden_size
        self.weight_bytes = decoder.weights.num_bytes
        self.rope_switch = decoder.blueprint.rope_switch

    def batches(self, chunks: list[Chunk]) -> list[list[Chunk]]:
        """Pooled chunks go apart, since they read every row but need no logits."""
        kinds = ([c for c in chunks if c.is_pooled == is_pooled] for is_pooled in (False, True))
        return [batch for batch in kinds if batch]

    def run(self, chunks: list[Chunk]) -> list[Array]:
        spans = [_span(chunk) for chunk in chunks]
        wants_logits = not chunks[0].is_pooled
        rows = self.decoder.step(self._embeddings(chunks), spans, wants_logits=wants_logits)
        ends = accumulate(chunk.num_outputs for chunk in chunks)
        return [rows[end - c.num_outputs : end] for c, end in zip(chunks, ends, strict=True)]

    def to_numpy(self, rows: Array) -> Array:
        return np.array(rows)

    def _embeddings(self, chunks: list[Chunk]) -> Array:
        embeddings = self.decoder.embed([token for chunk in chunks for token in chunk.token_ids])
        row = 0
        for chunk in chunks:
            if chunk.sequence.embeddings is not None:
                given = chunk.sequence.embeddings[chunk.start : chunk.end]
                embeddings[row : row + len(given)] = given
            row += len(chunk)
        return embeddings


def _span(chunk: Chunk) -> Span:
    sequence, counts = chunk.sequence, (chunk.start, len(chunk), chunk.num_outputs)
    return Span(*counts, sequence.blocks, sequence.is_long, sequence.window_blocks)
