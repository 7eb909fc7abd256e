"""Finds out at load time how a model can be run, by reading its config and by trying it.

The paged path is taken only if it gives the model's own logits on a small batch.
"""

import logging
import random
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel

from .. import private
from ..run import attention
from ..run.attention import KVCache, LayerSpec
from ..run.lora import Adapters
from ..run.media import MERGING_MODELS, modalities
from ..run.paged import DecodeKernel, PagedRunner
from ..run.torch_runner import TorchRunner, rope_switch
from ..run.unpaged import UnpagedRunner
from ..schedule.sequence import Chunk, Sequence

log = logging.getLogger(__name__)

PAGED_LAYER_TYPES = {"full_attention", "sliding_attention", "attention"}
UNDERSTOOD_OPTIONS = {"scaling", "sliding_window", "dropout", "position_ids", "is_causal"}
UNRELATED_OPTIONS = {"use_cache", "return_dict", "position_embeddings"}
NUM_TOKENS = 8
NUM_READ = 5
PIECES = ((0, 4, 1), (4, 7, 3), (7, 8, 1))
"""The start, end and outputs of a first chunk, a later one and a decode step."""


class NotPageable(Exception):
    """Its message completes "... takes the unpaged path, because"."""


class Probe:
    def __init__(self, model: PreTrainedModel, adapters: Adapters) -> None:
        self._model = model
        self._adapters = adapters
        self._text_config = model.config.get_text_config(decoder=True)
        self._own_attention = private.get_attention(self._text_config)
        embedding: Any = model.get_input_embeddings()
        vocab_size = len(embedding.weight)
        # Special tokens gather at the two ends of a vocabulary.
        ordinary = range(vocab_size // 4, vocab_size // 2)
        self._prompts = [random.Random(seed).choices(ordinary, k=NUM_TOKENS) for seed in (0, 1)]
        unpaged = UnpagedRunner(model, adapters)
        self._expected = [
            unpaged.run([Chunk(Sequence(ids), 0, NUM_TOKENS, NUM_READ)])[0] for ids in self._prompts
        ]
        self.vocab_size = min(vocab_size, self._expected[0].shape[1])

    def enable_paging(self, context_length: int) -> list[LayerSpec] | None:
        """Switch the model to our attention and describe its layers, or leave it and say why."""
        try:
            self._check_config(context_length)
            private.set_attention(self._text_config, attention.NAME)
            specs = self._trace_layers()
            if not self.agrees(specs, None):
                raise NotPageable("batching changes its logits")
        except Exception as error:  # A model's own code may object in any way.
            private.set_attention(self._text_config, self._own_attention)
            reason = error if isinstance(error, NotPageable) else f"batching raises {error!r}"
            log.info("the model takes the unpaged path, one request at a time, because %s", reason)
            return None
        return specs

    def agrees(self, specs: list[LayerSpec], kernel: DecodeKernel | None) -> bool:
        """Whether two prompts, computed together in pieces, get their own logits."""
        cache = KVCache(specs, NUM_TOKENS, 2, self._model.device)
        runner = PagedRunner(self._model, self._adapters, cache, kernel)
        return self._matches(runner, self._sequences())

    def resumes_prompts(self) -> bool:
        """Whether the unpaged path may split a prompt."""
        try:
            return self._matches(UnpagedRunner(self._model, self._adapters), self._sequences()[:1])
        except (RuntimeError, ValueError, IndexError):
            return False

    def interleaves(self) -> bool:
        """Whether sequences may take turns. A few models keep their state in their layers."""
        runner = UnpagedRunner(self._model, self._adapters, resumes_prompts=False)
        return self._matches(runner, self._sequences())

    def _sequences(self) -> list[Sequence]:
        """The two prompts, in alternate blocks of two slots."""
        return [
            Sequence(ids, blocks=list(range(index, NUM_TOKENS, 2)))
            for index, ids in enumerate(self._prompts)
        ]

    def unpaged_cache_bytes(self) -> tuple[int, int]:
        """What a sequence's own cache holds: a fixed number of bytes, and more for each token."""
        sizes = []
        for length in (1, 2):
            sequence = Sequence(self._prompts[0])
            UnpagedRunner(self._model, self._adapters).run([Chunk(sequence, 0, length, 1)])
            tensors = _tensors_in([*map((sequence.model_kwargs or {}).get, private.CACHE_NAMES)], 6)
            sizes.append(sum(tensor.nbytes for tensor in tensors))
        per_token = max(sizes[1] - sizes[0], 0)
        return max(sizes[0] - per_token, 0), per_token

    def _matches(self, runner: TorchRunner, sequences: list[Sequence]) -> bool:
        steps = []
        for piece in PIECES:
            batches = runner.batches([Chunk(sequence, *piece) for sequence in sequences])
            steps.append([rows for batch in batches for rows in runner.run(batch)])
        actual = torch.stack([torch.cat(parts) for parts in zip(*steps, strict=True)]).float()
        expected = torch.stack(self._expected[: len(sequences)]).float()
        spread = (expected - expected.mean(dim=-1, keepdim=True)).norm(dim=-1)
        errors = (actual - expected).norm(dim=-1) / spread
        if self._model.dtype == torch.float32 and not getattr(self._model, "is_quantized", False):
            return bool(errors.max() < 1e-3)
        # Coarse rounding can send a token to another expert, so a few rows may be far off.
        return bool(errors.median() < 0.1)

    def _check_config(self, context_length: int) -> None:
        model = self._model
        if other := set(self._layer_types()) - PAGED_LAYER_TYPES:
            raise NotPageable(f"it has layers of type {', '.join(sorted(other))}")
        if modalities(model) and model.config.model_type not in MERGING_MODELS:
            raise NotPageable("its media may change positions or attention")
        if context_length > (rope_switch(model) or context_length):
            raise NotPageable(
                f"its RoPE changes at {rope_switch(model)} tokens (see max_model_len)"
            )
        if getattr(self._text_config, "attn_temperature_tuning", False):
            raise NotPageable("its attention depends on the length of its own cache")
        if len({parameter.device for parameter in model.parameters()}) > 1:
            raise NotPageable("it is spread over several devices")

    def _layer_types(self) -> list[str]:
        return getattr(self._text_config, "layer_types", None) or []

    def _trace_layers(self) -> list[LayerSpec]:
        """Record what each layer asks of the attention function."""
        specs = []

        def record(query: Tensor, key: Tensor, value: Tensor, options: dict[str, Any]) -> Tensor:
            used = {
                name
                for name, set_to in options.items()
                if set_to is not None and set_to is not False
            }
            if unknown := used - UNDERSTOOD_OPTIONS - UNRELATED_OPTIONS:
                raise NotPageable(f"its attention takes {', '.join(sorted(unknown))}")
            if key.shape != value.shape:
                raise NotPageable("its keys and values differ in shape")
            window = self._window(len(specs))
            if options.get("sliding_window", window) != window:
                raise NotPageable("its config and its layers disagree on the sliding window")
            _, num_heads, _, dim = query.shape
            scale = options.get("scaling") or dim**-0.5
            specs.append(LayerSpec(num_heads, key.shape[1], dim, float(scale), window, key.dtype))
            return torch.zeros_like(query).transpose(1, 2).contiguous()

        with attention.attending(record):
            self._model(torch.tensor(self._prompts[:1], device=self._model.device), use_cache=False)
        if len(specs) != self._text_config.num_hidden_layers:
            raise NotPageable("not each of its layers calls transformers' attention interface once")
        return specs

    def _window(self, index: int) -> int | None:
        """The rule by which transformers sizes a layer's own cache."""
        layer_types = self._layer_types()
        if layer_types and layer_types[index] != "sliding_attention":
            return None
        return getattr(self._text_config, "sliding_window", None) or None


def _tensors_in(value: Any, depth: int) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif depth:
        fields = getattr(value, "__dict__", value)
        children = fields.values() if isinstance(fields, dict) else fields
        for child in children if isinstance(fields, dict | list | tuple) else ():
            yield from _tensors_in(child, depth - 1)
