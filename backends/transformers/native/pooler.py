"""Embeds, ranks and labels tokens on the compiled step, with a batch's inputs laid end to end.

A model is two graphs. The first gives the tokens' states, and the second, its head, takes those
once they are pooled.
"""

from collections.abc import Iterator
from itertools import accumulate, pairwise

from ....common.config.schema import Pooling
from ....common.engine import Feature, PoolRequest
from ....common.engine.tensor import Tensor
from ...shared.pooling import REDUCERS, answer_score, normalized
from ..batch.pooler import Pooler
from ..weights.tensor import Array, Format
from .library import Kernels
from .models import Decoder, Encoder
from .ops import Cache, Graph, Span
from .program import PAGE, Memory, Program

PER_TOKEN = (Feature.EMBED_TOKENS, Feature.CLASSIFY_TOKENS)


class CompiledPooler(Pooler):
    runtime, device_name = "compiled", "cpu"

    def __init__(
        self,
        model: Decoder | Encoder,
        body: Graph,
        head: Graph | None,
        kernels: Kernels,
        pooling: Pooling,
        *,
        context_length: int,
        max_tokens: int,
        max_rows: int,
    ) -> None:
        """Each graph has one output, "states"."""
        self.max_tokens, self.max_rows = max_tokens, max_rows
        self.hidden_size = body.outputs["states"][0].width
        self.weight_bytes = body.store.num_bytes.total()
        self._model, self._pooling = model, pooling
        _share_caches(body)
        num_pages = max(context_length, max_tokens) // PAGE + max_rows
        self._memory = Memory(Format.F32, PAGE, num_pages, num_pages, num_states=max_rows)
        self._body = Program(body, kernels, self._memory)
        self._head = head and Program(head, kernels, self._memory)

    def forward(self, requests: list[PoolRequest]) -> list[Tensor]:
        spans = list(self._spans(requests))
        states = _split(self._body.run(spans, "states"), [span.num_outputs for span in spans])
        if len(requests[0].token_ids) > 4 * self.max_tokens:  # Give back what a long input took.
            self._body = Program(self._body.graph, self._body.kernels, self._memory)
        return [
            Tensor.from_numpy(self._finish(*each)) for each in zip(requests, states, strict=True)
        ]

    def _spans(self, requests: list[PoolRequest]) -> Iterator[Span]:
        page, switch = 0, self._model.rope_switch
        for index, request in enumerate(requests):
            length, read = len(request.token_ids), self._rows_read(request)
            pages = range(page, page := page + -(-length // PAGE))
            yield Span(
                token_ids=request.token_ids,
                segment_ids=request.segment_ids,
                position=0,
                num_outputs=len(read),
                num_unread=length - read.stop,
                blocks=pages,
                next_state=index,
                is_long=length > (switch or length),
            )

    def _rows_read(self, request: PoolRequest) -> range:
        """Past the last attention, only these are computed."""
        rows, model = range(len(request.token_ids)), self._model
        if request.output in PER_TOKEN:
            return rows
        if request.output == Feature.RERANK and isinstance(model, Decoder):
            # transformers' classifiers pass over padding at the end, even if the text has it.
            pad = None if self._pooling.answers else model.pad_token_id
            last = next((row for row in reversed(rows) if request.token_ids[row] != pad), 0)
            return rows[last : last + 1]
        return {"cls": rows[:1], "last": rows[-1:]}.get(self._mode(request), rows)

    def _mode(self, request: PoolRequest) -> str:
        if request.output == Feature.RERANK and isinstance(self._model, Encoder):
            return self._model.classifier_pooling
        return self._pooling.mode

    def _finish(self, request: PoolRequest, states: Array) -> Array:
        if request.output == Feature.EMBED_TOKENS:
            return states
        if request.output == Feature.CLASSIFY_TOKENS:
            return self._run_head(states)
        vector = self._run_head(REDUCERS[self._mode(request)](states)[None])[0]
        if request.output == Feature.RERANK:
            return answer_score(vector) if self._pooling.answers else vector
        return normalized(vector) if self._pooling.normalize else vector

    def _run_head(self, rows: Array) -> Array:
        if self._head is None:
            return rows
        span = Span([0] * len(rows), 0, len(rows), blocks=(), embeddings=rows)
        return self._head.run([span], "states")


def _split(rows: Array, counts: list[int]) -> list[Array]:
    return [rows[start:end] for start, end in pairwise(accumulate(counts, initial=0))]


def _share_caches(graph: Graph) -> None:
    """No later pass reads a layer's keys, so the next layer's take their place."""
    ops = [op for op in graph.ops if "cache" in op.fields]
    last_use = {op.fields["cache"]: op for op in ops}
    free: list[Cache] = []
    shared: dict[Cache, Cache] = {}
    for op in ops:
        if (own := op.fields["cache"]) not in shared:
            shared[own] = next((each for each in free if each.shape == own.shape), own)
            free = [each for each in free if each is not shared[own]]
        op.fields["cache"] = shared[own]
        if op is last_use[own]:
            free.append(shared[own])
