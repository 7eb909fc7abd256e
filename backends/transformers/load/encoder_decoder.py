"""Builds the runner of an encoder-decoder model, and sizes its prompt, its output and its cache."""

import logging
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import msgspec
from transformers import PreTrainedModel

from ....common.config.checkpoint import read_window
from ....common.config.schema import ModelConfig
from ....common.errors import LoadError
from ..run.encoder_decoder import EncoderDecoderRunner
from ..run.lora import LoraAdapters
from ..schedule.sequence import Chunk, Sequence
from .arguments import Arguments
from .capacity import Capacity, Footprint
from .generation_config import read_decoder_rules
from .probe import tensors_in

log = logging.getLogger(__name__)

DEFAULT_WINDOW = 1024
"""For models that declare none, such as mT5. An encoder's memory grows with the square of it."""


def build_encoder_decoder(
    config: ModelConfig,
    arguments: Arguments,
    model: PreTrainedModel,
    adapters: LoraAdapters,
    plan: Callable[..., Capacity],
) -> tuple[EncoderDecoderRunner, Capacity]:
    """`plan` sizes the cache for the device, as it does for any model on torch."""
    runner = EncoderDecoderRunner(model, adapters)
    generation_config: Any = model.generation_config
    runner.decoder_rules = read_decoder_rules(config, arguments, generation_config.to_dict())
    try:
        runner.vocab_size, footprint = _measure(runner)
    except Exception as error:  # A model's own code may object in any way.
        raise LoadError(
            f"the embedded engine cannot run {type(model).__name__} on text: {error!r}; keep "
            "this model on one of LocalAI's own backends"
        ) from error

    max_prompt, max_output = _window(config, model, "encoder"), _window(config, model, "decoder")
    total = max_prompt + max_output
    capacity = plan(
        _with_context(config, total),
        arguments,
        model,
        footprint,
        lambda _: runner.run([_first_chunk(max_prompt, 1)]),
    )
    if capacity.context_length < total:  # The budget is too small, so both sides give way.
        max_output = max(max_output * capacity.context_length // total, 1)
        max_prompt = capacity.context_length - max_output
    log.info(
        "the model is an encoder-decoder, whose requests take turns; each has up to %d tokens of "
        "prompt and %d of output",
        *(max_prompt, max_output),
    )
    return runner, replace(capacity, context_length=max_prompt, max_output_tokens=max_output)


def _window(config: ModelConfig, model: PreTrainedModel, side: str) -> int:
    """The most tokens that one side, "encoder" or "decoder", takes."""
    whole = model.config.to_dict()
    own = whole.get(side) or whole
    own = own.get("text_config") or own
    declared = own.get(f"max_{side}_position_embeddings") or read_window(own)
    wanted = config.settings.max_model_len
    # T5's positions are relative, so its window is only the length that it was trained on.
    if not declared or "relative_attention_num_buckets" in own:
        return wanted or declared or DEFAULT_WINDOW
    if wanted and wanted > declared:
        log.warning("max_model_len is cut to %d, the longest that the %s takes", declared, side)
    return min(declared, wanted or declared)


def _with_context(config: ModelConfig, num_tokens: int) -> ModelConfig:
    """The cache holds a sequence's prompt and output together."""
    return msgspec.structs.replace(
        config,
        checkpoint=msgspec.structs.replace(config.checkpoint, window=None),
        settings=msgspec.structs.replace(config.settings, max_model_len=num_tokens),
    )


def _measure(runner: EncoderDecoderRunner) -> tuple[int, Footprint]:
    """The vocabulary's size, and what a token of the prompt or of the output keeps in memory."""
    sizes = []
    for lengths in ((2, 1), (3, 1), (2, 2)):
        chunk = _first_chunk(*lengths)
        (logits,) = runner.run([chunk])
        sizes.append(sum(tensor.nbytes for tensor in tensors_in(chunk.sequence.model_kwargs, 8)))
    vocab_size = min(logits.shape[1], len(runner.model.get_input_embeddings().weight))
    return vocab_size, Footprint(per_token=max(sizes) - sizes[0])


def _first_chunk(num_encoder_tokens: int, num_decoder_tokens: int) -> Chunk:
    length = num_encoder_tokens + num_decoder_tokens
    return Chunk(Sequence([0] * length, num_encoder_tokens=num_encoder_tokens), 0, length, 1)
