"""Builds the runner of an encoder-decoder model, and sizes its prompt, its output and its cache."""

import logging
from dataclasses import replace
from typing import Any

from transformers import PreTrainedModel

from .....common.config.checkpoint import read_window
from .....common.config.schema import ModelConfig
from .....common.errors import LoadError
from .....common.text.tokenizer import Tokenizer
from ...batch.cache_spec import CacheSpec
from ...batch.sequence import Chunk, Sequence
from ...loop.arguments import Arguments
from ...loop.assembly import DecoderStart, LoadedModel
from ..encoder_decoder import EncoderDecoderRunner
from ..lora import LoraAdapters
from .budget import plan_on_device
from .probe import tensors_in

log = logging.getLogger(__name__)

DEFAULT_WINDOW = 1024
"""For models that declare none, such as mT5. An encoder's memory grows with the square of it."""


def build_encoder_decoder(
    config: ModelConfig,
    arguments: Arguments,
    model: PreTrainedModel,
    adapters: LoraAdapters,
) -> LoadedModel:
    start = _read_start(config, arguments, model.generation_config)
    try:
        num_logits, spec = _measure(EncoderDecoderRunner(model, adapters))
    except Exception as error:  # A model's own code may object in any way.
        raise LoadError(
            f"the embedded engine cannot run {type(model).__name__} on text: {error!r}; keep "
            "this model on one of LocalAI's own backends"
        ) from error

    max_prompt, max_output = _window(config, model, "encoder"), _window(config, model, "decoder")
    total = max_prompt + max_output  # The cache holds a sequence's prompt and output together.
    runner = EncoderDecoderRunner(model, adapters, num_logits)
    capacity = plan_on_device(
        config, arguments, model, spec, lambda _: runner.run([_first_chunk(max_prompt, 1)]), total
    )
    if capacity.context_length < total:  # The budget is too small, so both sides give way.
        max_output = max(max_output * capacity.context_length // total, 1)
        max_prompt = capacity.context_length - max_output
    log.info(
        "the model is an encoder-decoder, whose requests take turns; each has up to %d tokens of "
        "prompt and %d of output",
        *(max_prompt, max_output),
    )
    capacity = replace(capacity, context_length=max_prompt, max_output_tokens=max_output)
    return LoadedModel(runner, capacity, decoder_start=start)


def _read_start(config: ModelConfig, arguments: Arguments, defaults: Any) -> DecoderStart:
    given = defaults.to_diff_dict() | config.checkpoint.generation_config
    token_id = given.get("decoder_start_token_id", given.get("bos_token_id"))
    if not isinstance(token_id, int):
        raise LoadError(
            f"{config.name} does not say which token its decoder starts with; set "
            "decoder_start_token_id in its generation_config.json"
        )
    if (token := arguments.forced_bos_token) is None:
        return DecoderStart(token_id, given.get("forced_bos_token_id"))
    known = Tokenizer.for_model(config).added_tokens
    if token not in known:
        raise LoadError(
            f"forced_bos_token is {token!r}, which is not a special token of {config.name}; "
            f"its last ones are {', '.join(list(known)[-4:])}"
        )
    return DecoderStart(token_id, known[token])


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


def _measure(runner: EncoderDecoderRunner) -> tuple[int, CacheSpec]:
    """The width of the logits, and what a token of the prompt or of the output keeps in memory."""
    sizes = []
    for lengths in ((2, 1), (3, 1), (2, 2)):
        chunk = _first_chunk(*lengths)
        (logits,) = runner.run([chunk])
        sizes.append(sum(tensor.nbytes for tensor in tensors_in(chunk.sequence.model_kwargs, 8)))
    return logits.shape[1], CacheSpec(per_token=max(sizes) - sizes[0])


def _first_chunk(num_encoder_tokens: int, num_decoder_tokens: int) -> Chunk:
    length = num_encoder_tokens + num_decoder_tokens
    return Chunk(Sequence([0] * length, num_encoder_tokens=num_encoder_tokens), 0, length, 1)
