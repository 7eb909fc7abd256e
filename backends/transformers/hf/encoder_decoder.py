"""Runs an encoder-decoder model, such as T5 or BART. Each sequence has a cache of its own.

The scheduler sees one list of tokens: the encoder's input, the decoder's start token, and then the
output. It therefore budgets, preempts and cancels these sequences as it does any others.
"""

from typing import Any
from weakref import WeakValueDictionary

import torch
from torch import Tensor
from transformers import DynamicCache, EncoderDecoderCache, PreTrainedModel

from ..batch.sequence import Chunk, Sequence
from . import private
from .lora import LoraAdapters
from .runner import TorchRunner


class EncoderDecoderRunner(TorchRunner):
    runtime = "encoder-decoder"
    # An encoder attends in both directions, so it must read the whole prompt at once.
    is_paged = takes_drafts = resumes_prompts = False

    def __init__(
        self, model: PreTrainedModel, adapters: LoraAdapters, num_logits: int | None = None
    ) -> None:
        super().__init__(model, adapters, num_logits)
        self._encodings = WeakValueDictionary[object, Any]()
        """Those of the running sequences, so that a request's `n` sequences share one."""

    def batches(self, chunks: list[Chunk]) -> list[list[Chunk]]:
        return [[chunk] for chunk in chunks]

    def run(self, chunks: list[Chunk]) -> list[Tensor]:
        (chunk,) = chunks
        sequence = chunk.sequence
        decoder_ids = sequence.token_ids[max(chunk.start, sequence.num_encoder_tokens) : chunk.end]
        with self.adapters.applied(chunks):
            # A preempted sequence rereads its output token by token, as it wrote it. Given a
            # cache, some decoders (FSMT's) mask nothing, and would let a token see later ones.
            for token_id in decoder_ids[:-1]:
                self._decode(sequence, token_id)
            return [self._decode(sequence, decoder_ids[-1])]

    def _decode(self, sequence: Sequence, token_id: int) -> Tensor:
        kwargs = sequence.model_kwargs or self._first_kwargs(sequence)
        output = self.model(decoder_input_ids=self._batch_of([token_id]), **kwargs)
        sequence.model_kwargs = kwargs | {
            name: output[name] for name in private.CACHE_NAMES if name in output
        }
        return output.logits[0]

    def _first_kwargs(self, sequence: Sequence) -> dict[str, Any]:
        prompt = sequence.token_ids[: sequence.num_encoder_tokens]
        ids = self._batch_of(prompt)
        mask = torch.ones_like(ids)
        key = sequence.adapter, tuple(prompt)
        encoding = self._encodings[key] = self._encodings.get(key) or self.model.get_encoder()(
            input_ids=ids, attention_mask=mask, return_dict=True
        )
        kwargs = {"encoder_outputs": encoding, "attention_mask": mask}
        if private.takes_dynamic_cache(self.model):
            own = DynamicCache(config=self.model.config.get_text_config(decoder=True))
            # Cross-attention sees all of the prompt, even in a layer with a sliding window.
            kwargs["cache"] = EncoderDecoderCache(own, DynamicCache())
        return kwargs | {"use_cache": True, "return_dict": True}

    def _batch_of(self, token_ids: list[int]) -> Tensor:
        return torch.tensor([token_ids], device=self.device)
