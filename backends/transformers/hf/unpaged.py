"""Runs each sequence alone with a cache of its own, as `generate` does. It suits any model."""

from itertools import pairwise
from typing import Any

import torch
from torch import Tensor
from transformers import DynamicCache, PreTrainedModel

from ..batch.sequence import Chunk, Sequence
from . import private
from .lora import LoraAdapters
from .runner import TorchRunner, to_model


class UnpagedRunner(TorchRunner):
    runtime = "unpaged"
    is_paged = takes_drafts = False

    def __init__(
        self,
        model: PreTrainedModel,
        adapters: LoraAdapters,
        num_logits: int | None = None,
        *,
        resumes_prompts: bool = True,
    ) -> None:
        super().__init__(model, adapters, num_logits)
        self.resumes_prompts = resumes_prompts

    def batches(self, chunks: list[Chunk]) -> list[list[Chunk]]:
        return [[chunk] for chunk in chunks]

    def run(self, chunks: list[Chunk]) -> list[Tensor]:
        (chunk,) = chunks
        first_output = chunk.end - chunk.num_outputs
        outputs = []
        with self.adapters.applied(chunks):
            for start, end in pairwise(self._borders(chunk)):
                num_outputs = max(end - max(start, first_output), 0)
                outputs.append(self._forward(Chunk(chunk.sequence, start, end, num_outputs)))
        return [torch.cat(outputs)]

    def _borders(self, chunk: Chunk) -> list[int]:
        """Where the forward passes that compute this chunk begin and end."""
        sequence, start, end = chunk.sequence, chunk.start, chunk.end
        if self.rope_switch and start <= self.rope_switch < end:
            start = 0
        is_text = sequence.media is None and sequence.embeddings is None
        if is_text and (self.resumes_prompts or (start == 0 and self.rope_switch)):
            return [start, end]
        is_whole = start == 0 or (self.resumes_prompts and start < sequence.num_prompt_tokens)
        first_end = min(end, sequence.num_prompt_tokens) if is_whole else start + 1
        return [start, *range(first_end, end + 1)]

    def _forward(self, chunk: Chunk) -> Tensor:
        sequence, model = chunk.sequence, self.model
        ids = torch.tensor([sequence.token_ids[: chunk.end]], device=self.device)
        kwargs = sequence.model_kwargs
        if kwargs is None or chunk.start == 0:
            kwargs = self._first_kwargs(sequence, ids)
        else:
            kwargs = private.advance_kwargs(model, kwargs, len(chunk))
        inputs = model.prepare_inputs_for_generation(
            ids, next_sequence_length=len(chunk), is_first_iteration=chunk.start == 0, **kwargs
        )
        if sequence.embeddings is not None and chunk.start < sequence.num_prompt_tokens:
            given = sequence.embeddings[None, chunk.start : chunk.end]
            rows = torch.tensor(given, dtype=model.dtype, device=self.device)
            inputs |= {"input_ids": None, "inputs_embeds": rows}
        if "logits_to_keep" in self.parameters:
            inputs["logits_to_keep"] = 1 if chunk.is_pooled else max(chunk.num_outputs, 1)
        with self.recording_hidden_states(chunk.is_pooled) as hidden:
            output = model(**inputs, return_dict=True)
        sequence.model_kwargs = kwargs | {
            name: output[name] for name in private.CACHE_NAMES if name in output
        }
        rows = hidden[0] if chunk.is_pooled else output.logits[0]
        return rows[len(rows) - chunk.num_outputs :]

    def _first_kwargs(self, sequence: Sequence, ids: Tensor) -> dict[str, Any]:
        model = self.model
        kwargs = to_model(model, sequence.media.items[0]) if sequence.media else {}
        kwargs.pop("input_ids", None)
        if "attention_mask" in self.parameters:
            kwargs["attention_mask"] = torch.ones_like(ids)
        if "position_ids" in self.parameters:
            # Positions stay with the sequence: some models would keep M-RoPE's offset on `self`.
            kwargs["position_ids"] = private.prompt_position_ids(model, ids, kwargs)
        if private.takes_dynamic_cache(model):
            kwargs["cache"] = DynamicCache(config=model.config.get_text_config(decoder=True))
        return kwargs | {"use_cache": True}
