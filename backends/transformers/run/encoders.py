"""Runs a model's media encoders once for each item, and puts their output into a batch."""

from bisect import bisect_left
from collections import OrderedDict
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from ..schedule.sequence import Chunk, MediaItem
from .lora import LoraAdapters
from .media import media_positions, to_model

CACHE_BYTES = 128 << 20


class _Merged(Exception):
    """Carries the decoder's arguments out of a forward pass that need go no further."""


class Encoders:
    """An item's encoding is [depth, tokens, hidden size].

    The first of its layers replaces the input embeddings. Qwen3-VL has more, which its decoder adds
    to the output of its first layers.
    """

    def __init__(self, model: Any, adapters: LoraAdapters) -> None:
        self._model = model
        self._adapters = adapters
        self._cache: OrderedDict[tuple[str | None, bytes], Tensor] = OrderedDict()
        self._num_bytes = 0

    def encode(self, chunks: list[Chunk]) -> tuple[list[int], list[Tensor]]:
        """The rows of this batch that hold media, and their encodings.

        An item that the prefix cache covers is in no chunk, and so is never encoded.
        """
        found: list[tuple[list[int], Tensor]] = []
        first_row = 0
        for chunk in chunks:
            for item in chunk.sequence.media.items if chunk.sequence.media else ():
                start, end = (bisect_left(item.positions, at) for at in (chunk.start, chunk.end))
                if start < end:
                    rows = [first_row + at - chunk.start for at in item.positions[start:end]]
                    found.append((rows, self._encoding(item, chunk)[:, start:end]))
            first_row += len(chunk)
        return [row for rows, _ in found for row in rows], [encoding for _, encoding in found]

    @contextmanager
    def merged(self, rows: list[int], encodings: list[Tensor]) -> Iterator[None]:
        """Within this, the model's forward pass has the encodings in these rows."""

        def merge(_: nn.Module, args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
            inputs, *deeper = torch.cat(encodings, 1)
            embeddings = kwargs["inputs_embeds"]
            is_media = embeddings.new_zeros(embeddings.shape[:2], dtype=torch.bool)
            is_media[0, rows] = True
            embeddings[0, rows] = inputs
            if deeper:
                kwargs |= {"visual_pos_masks": is_media, "deepstack_visual_embeds": deeper}
            return args, kwargs

        with ExitStack() as hooks:
            if rows:
                decoder = self._model.get_decoder()
                hooks.enter_context(decoder.register_forward_pre_hook(merge, with_kwargs=True))
            yield

    def _encoding(self, item: MediaItem, chunk: Chunk) -> Tensor:
        if item.encoded is not None:
            return item.encoded
        key = (chunk.sequence.adapter, item.key)
        if key not in self._cache:
            with self._adapters.applied([chunk]):
                self._cache[key] = self._run_encoder(item)
            self._num_bytes += self._cache[key].nbytes
        self._cache.move_to_end(key)
        item.encoded = self._cache[key]
        while self._num_bytes > CACHE_BYTES:
            self._num_bytes -= self._cache.popitem(last=False)[1].nbytes
        return item.encoded

    def _run_encoder(self, item: MediaItem) -> Tensor:
        """The model's own code encodes and merges. It is stopped where it calls its decoder."""

        def intercept(_: nn.Module, __: Any, kwargs: dict[str, Any]) -> None:
            raise _Merged(kwargs)

        model = self._model
        with model.get_decoder().register_forward_pre_hook(intercept, with_kwargs=True):
            try:
                model(**to_model(model, item), use_cache=False)
            except _Merged as merged:
                (kwargs,) = merged.args
                positions = media_positions(model, item.tensors["input_ids"][0].tolist())
                inputs = kwargs["inputs_embeds"][0, positions]
                deeper = kwargs.get("deepstack_visual_embeds") or ()
                return torch.stack([inputs, *(each.to(inputs) for each in deeper)])
        raise RuntimeError("the model did not call its decoder")
