"""Runs a step's chunks in one call of the compiled CPU step."""

from itertools import accumulate

import numpy as np

from ..batch.inputs import media_rows, rope_positions
from ..batch.runner import Runner
from ..batch.sequence import Chunk
from ..sample import host
from ..weights.tensor import Array
from .ops import Span
from .program import Program


class CompiledRunner(Runner):
    runtime = "compiled"

    def __init__(
        self,
        program: Program,
        dtype_name: str,
        rope_switch: int | None,
        adapter_names: frozenset[str],
    ) -> None:
        self.program = program
        self.sampler = host
        self.device_name, self.dtype_name = "cpu", dtype_name
        outputs = program.graph.outputs
        self.vocab_size, self.hidden_size = outputs["logits"][0].width, outputs["states"][0].width
        self.weight_bytes = program.graph.store.num_bytes.total()
        self.adapter_names = adapter_names
        self.rope_switch = rope_switch
        self.takes_embeddings = program.graph.takes_embeddings

    def batches(self, chunks: list[Chunk]) -> list[list[Chunk]]:
        """Pooled chunks go apart, since they read every row but need no logits."""
        kinds = ([c for c in chunks if c.is_pooled == is_pooled] for is_pooled in (False, True))
        return [batch for batch in kinds if batch]

    def run(self, chunks: list[Chunk]) -> list[Array]:
        output = "states" if chunks[0].is_pooled else "logits"
        rows = self.program.run([_span(chunk) for chunk in chunks], output)
        ends = accumulate(chunk.num_outputs for chunk in chunks)
        return [rows[end - c.num_outputs : end] for c, end in zip(chunks, ends, strict=True)]

    def to_numpy(self, rows: Array) -> Array:
        return np.array(rows)


def _span(chunk: Chunk) -> Span:
    sequence, given = chunk.sequence, chunk.sequence.embeddings
    span = Span(
        token_ids=chunk.token_ids,
        position=chunk.start,
        num_outputs=chunk.num_outputs,
        blocks=sequence.blocks,
        window_blocks=sequence.window_blocks,
        state=sequence.state,
        next_state=sequence.next_state,
        is_long=sequence.is_long,
        adapter=sequence.adapter,
        embeddings=None if given is None else given[chunk.start : chunk.end],
    )
    if media := sequence.media:
        span.media = media_rows([chunk])
        span.rope_positions = [axes[-3:] for axes in rope_positions(chunk)]
        runs = [run for run in media.spans if chunk.start < run.stop <= chunk.end]
        span.both_ways = dict.fromkeys(media.span_layers, runs)
    return span
