"""Finds out at load time how a model can be run, by reading its config and by trying it.

The paged path is taken only if it gives the model's own logits on a small batch.
"""

import logging
import random
from collections.abc import Iterator
from contextlib import ExitStack
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import PreTrainedModel

from .....common.engine import Feature, Media, tensor
from ...batch.cache_spec import CacheSpec
from ...batch.sequence import Chunk, Sequence
from .. import private
from ..layer_types import unpaged_layer_types
from ..lora import LoraAdapters
from ..media.processor import MediaProcessor
from ..paged import attention
from ..paged.layout import Layout, NotPageable, trace_layout, trace_states
from ..paged.rewrites import rewrite_layers
from ..paged.runner import AttentionKernel, PagedRunner
from ..runner import TorchRunner
from ..unpaged import UnpagedRunner

log = logging.getLogger(__name__)

TESTED_WRAPPERS = {
    *("gemma3", "gemma4", "idefics3", "llama4", "llava", "mistral3", "smolvlm"),
    *("qwen2_5_vl", "qwen2_audio", "qwen3_5", "qwen3_vl"),
}
"""Other models with media are tried on an image at load, which can take a CPU many seconds."""
NUM_TOKENS = 8
NUM_READ = 5
PIECES = ((0, 4, 1), (4, 7, 3), (7, 8, 1))
"""The start, end and outputs of a first chunk, a later one and a decode step."""


class Probe:
    def __init__(
        self, model: PreTrainedModel, adapters: LoraAdapters, media: MediaProcessor
    ) -> None:
        self._media = media
        self._model = model
        self._adapters = adapters
        self._text_config = model.config.get_text_config(decoder=True)
        embedding: Any = model.get_input_embeddings()
        vocab_size = len(embedding.weight)
        # Special tokens gather at the two ends of a vocabulary.
        ordinary = range(vocab_size // 4, vocab_size // 2)
        self._prompts = [random.Random(seed).choices(ordinary, k=NUM_TOKENS) for seed in (0, 1)]
        unpaged = UnpagedRunner(model, adapters)
        self._expected = [
            unpaged.run([Chunk(Sequence(ids), 0, NUM_TOKENS, NUM_READ)])[0] for ids in self._prompts
        ]
        self.num_logits = self._expected[0].shape[1]

    def enable_paging(self) -> Layout | None:
        """Switch the model to our attention and describe its layers, or leave it and say why."""
        model, config = self._model, self._text_config
        ids = torch.tensor(self._prompts[:1], device=model.device)
        try:
            with ExitStack() as undo:
                self._check_config()
                states, image_logits = trace_states(model, ids), self._own_image_logits()
                undo.callback(private.set_attention, config, private.get_attention(config))
                private.set_attention(config, attention.NAME)
                rewrite_layers(model, undo, has_adapters=bool(self._adapters.names))
                layout = trace_layout(model, ids, states)
                if not self.agrees(layout, None):
                    raise NotPageable("batching changes its logits")
                if image_logits is not None and not self._agrees_on_image(layout, image_logits):
                    raise NotPageable("batching changes its logits for an image")
                undo.pop_all()
        except Exception as error:  # A model's own code may object in any way.
            reason = error if isinstance(error, NotPageable) else f"batching raises {error!r}"
            log.info("the model takes the unpaged path, one request at a time, because %s", reason)
            return None
        log.info("the model takes the paged path, which batches its %s", layout.describe())
        return layout

    def agrees(self, layout: Layout, kernel: AttentionKernel | None) -> bool:
        """Whether two prompts, computed together in pieces, get their own logits."""
        return self._matches(self.trial_runner(layout, 2, NUM_TOKENS, kernel), self._sequences())

    def trial_runner(
        self,
        layout: Layout,
        block_size: int,
        num_blocks: int,
        kernel: AttentionKernel | None = None,
    ) -> PagedRunner:
        """A runner with memory for two sequences."""
        sizes = {"block_size": block_size, "num_blocks": num_blocks, "num_states": 4}
        caches = layout.allocate(self._model.device, **sizes)
        return PagedRunner(self._model, self._adapters, *caches, kernel)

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
            Sequence(ids, blocks=list(range(index, NUM_TOKENS, 2)), next_state=2 * index)
            for index, ids in enumerate(self._prompts)
        ]

    def unpaged_cache_spec(self) -> CacheSpec:
        """What a sequence's own cache holds: a fixed number of bytes, and more for each token."""
        sizes = []
        for length in (1, 2):
            sequence = Sequence(self._prompts[0])
            UnpagedRunner(self._model, self._adapters).run([Chunk(sequence, 0, length, 1)])
            tensors = tensors_in([*map((sequence.model_kwargs or {}).get, private.CACHE_NAMES)], 6)
            sizes.append(sum(tensor.nbytes for tensor in tensors))
        per_token = max(sizes[1] - sizes[0], 0)
        return CacheSpec(per_token=per_token, per_sequence=max(sizes[0] - per_token, 0))

    def _matches(self, runner: TorchRunner, sequences: list[Sequence]) -> bool:
        steps = []
        for piece in PIECES:
            batches = runner.batches([Chunk(sequence, *piece) for sequence in sequences])
            steps.append([rows for batch in batches for rows in runner.run(batch)])
            for sequence in sequences:
                written = sequence.next_state or 0
                sequence.state, sequence.next_state = written, written ^ 1
        actual = torch.stack([torch.cat(parts) for parts in zip(*steps, strict=True)])
        return self._is_close(actual.float(), torch.stack(self._expected[: len(sequences)]).float())

    def _is_close(self, actual: Tensor, expected: Tensor) -> bool:
        spread = (expected - expected.mean(dim=-1, keepdim=True)).norm(dim=-1)
        errors = (actual - expected).norm(dim=-1) / spread
        rounds = any(
            getattr(self._model, name, False) for name in ("is_quantized", "rounds_inputs")
        )
        if self._model.dtype == torch.float32 and not rounds:
            return bool(errors.max() < 1e-3)
        # Coarse rounding can send a token to another expert, so a few rows may be far off.
        return bool(errors.median() < 0.1)

    def _check_config(self) -> None:
        if other := unpaged_layer_types(getattr(self._text_config, "layer_types", None) or ()):
            raise NotPageable(f"it has layers of type {', '.join(other)}")
        if len({parameter.device for parameter in self._model.parameters()}) > 1:
            raise NotPageable("it is spread over several devices")

    def _own_image_logits(self) -> Tensor | None:
        """The logits after a prompt with an image, if the model's media need a trial."""
        features = self._media.features
        if not features or self._model.config.model_type in TESTED_WRAPPERS:
            return None
        if Feature.AUDIO in features or Feature.IMAGE not in features:
            raise NotPageable("its media may change positions or attention")
        runner = UnpagedRunner(self._model, self._adapters)
        sequence = self._image_sequence("Describe", is_paged=False)
        return runner.run([Chunk(sequence, 0, len(sequence.token_ids), NUM_READ)])[0].float()

    def _agrees_on_image(self, layout: Layout, expected: Tensor) -> bool:
        """The image is first seen in another prompt, as an encoding from the cache would be."""
        sequences = [self._image_sequence(text, is_paged=True) for text in ("And", "Describe")]
        runner = self.trial_runner(layout, max(len(each.token_ids) for each in sequences), 1)
        logits = [runner.run([Chunk(s, 0, len(s.token_ids), NUM_READ)])[0] for s in sequences]
        return self._is_close(logits[-1].float(), expected)

    def _image_sequence(self, text: str, *, is_paged: bool) -> Sequence:
        pixels = np.random.default_rng(0).integers(0, 256, (112, 168, 3), np.uint8)
        image = Media("image", tensor.Tensor.from_numpy(pixels), "trial")
        prompt = f"{text} {self._media.image_prompt()} in one short sentence, please."
        token_ids, media = self._media.process(prompt, [image], is_paged=is_paged)
        for item in media.items if is_paged else ():
            item.encoded = self._media.encode(item, None)
        return Sequence(token_ids, media=media, blocks=[0], next_state=0)


def tensors_in(value: Any, depth: int) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif depth:
        fields = getattr(value, "__dict__", value)
        children = fields.values() if isinstance(fields, dict) else fields
        for child in children if isinstance(fields, dict | list | tuple) else ():
            yield from tensors_in(child, depth - 1)
