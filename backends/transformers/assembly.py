"""Loads a generative model, picks its path, and sizes its cache and its steps."""

import logging
from dataclasses import dataclass
from itertools import chain
from typing import Any

import torch
import transformers
from transformers import PreTrainedModel

from ...common.config.schema import ModelConfig
from ...common.errors import LoadError
from ..lora import stage_adapters
from .adapters import Adapters
from .arguments import Arguments, kv_budget
from .attention import KVCache, LayerSpec
from .blocks import BlockPool
from .loading import load_model
from .paged import PagedRunner
from .plain import PlainRunner
from .probe import Probe
from .scheduler import Scheduler, StepLimits
from .stepper import Stepper

log = logging.getLogger(__name__)

DEFAULT_CONTEXT_LENGTH = 8192
"""For models that declare none, such as Mamba."""
MAX_LOGIT_BYTES = 64 << 20
AUTO_CLASSES = ("AutoModelForMultimodalLM", "AutoModelForImageTextToText", "AutoModelForCausalLM")


@dataclass(frozen=True, slots=True)
class Assembly:
    stepper: Stepper
    context_length: int
    vocab_size: int
    hidden_size: int
    memory: dict[str, int]


@dataclass(frozen=True, slots=True)
class Capacity:
    num_blocks: int
    max_num_seqs: int
    context_length: int
    num_bytes: int


@torch.no_grad()
def assemble(config: ModelConfig, arguments: Arguments) -> Assembly:
    model = load_model(_auto_class(config), config)
    vocab_size, hidden_size = model.get_input_embeddings().weight.shape
    adapters = Adapters(model, {name: each.read() for name, each in stage_adapters(config).items()})
    probe = Probe(model, adapters, vocab_size)
    vocab_size = min(vocab_size, probe.num_logits)
    specs = probe.enable_paging(_wanted_context(config))
    weight_bytes = _weight_bytes(model)
    adapters.attach()

    costs = (0, sum(spec.bytes_per_token for spec in specs)) if specs else probe.plain_cache_bytes()
    capacity = _capacity(config, arguments, model.device, *costs)
    if specs:
        runner = _paged_runner(model, adapters, specs, capacity, arguments)
        can_split = True
    else:
        runner = PlainRunner(model, adapters)
        can_split = runner.resumes_prompts = probe.resumes_prompts()
        if arguments.num_speculative_tokens:
            log.warning("ignoring 'num_speculative_tokens': the plain path cannot undo a guess")
    limits = StepLimits(
        max_num_seqs=capacity.max_num_seqs,
        max_tokens=_max_step_tokens(arguments, model.device),
        max_logit_rows=MAX_LOGIT_BYTES // (4 * vocab_size),
        splits_prompts=can_split and config.settings.enable_chunked_prefill is not False,
        splits_media=bool(specs),
    )
    max_idle = _max_idle_blocks(config, arguments, model.device, capacity) if specs else 0
    scheduler = Scheduler(BlockPool(capacity.num_blocks, arguments.block_size, max_idle), limits)
    stepper = Stepper(
        scheduler, runner, can_guess=bool(specs), num_lookup_tokens=arguments.num_speculative_tokens
    )
    memory = {"weights": weight_bytes, "kv_cache": capacity.num_bytes}
    return Assembly(stepper, capacity.context_length, vocab_size, hidden_size, memory)


def _auto_class(config: ModelConfig) -> Any:
    """The loader that builds the whole model, with its encoders for media if it has any."""
    try:
        hf_config = transformers.AutoConfig.from_pretrained(
            config.checkpoint.path, trust_remote_code=config.settings.trust_remote_code
        )
    except (OSError, ValueError) as error:
        raise LoadError(f"transformers cannot load {config.name}: {error}") from error
    if hf_config.is_encoder_decoder:
        raise LoadError(
            f"{config.name} is an encoder-decoder model ({hf_config.model_type}), and the embedded "
            "engine generates with decoder-only models; keep it on LocalAI's transformers backend"
        )
    remote = getattr(hf_config, "auto_map", {})
    for name in AUTO_CLASSES:
        if name in remote or type(hf_config) in getattr(transformers, name)._model_mapping:
            return getattr(transformers, name)
    raise LoadError(f"transformers has no text generation model of type {hf_config.model_type!r}")


def _wanted_context(config: ModelConfig) -> int:
    window, wanted = config.checkpoint.window, config.settings.max_model_len
    return min(filter(None, (window, wanted)), default=DEFAULT_CONTEXT_LENGTH)


def _max_step_tokens(arguments: Arguments, device: torch.device) -> int:
    # Large enough for efficient matrix products, small enough not to hold up those who decode.
    return arguments.max_num_batched_tokens or (2048 if device.type == "cuda" else 256)


def _capacity(
    config: ModelConfig,
    arguments: Arguments,
    device: torch.device,
    bytes_per_sequence: int,
    bytes_per_token: int,
) -> Capacity:
    """Share the budget between sequences' fixed states, which get at most half, and blocks."""
    budget, block_size = kv_budget(config, arguments, device), arguments.block_size
    wanted = _wanted_context(config)
    num_seqs = config.settings.max_num_seqs or (256 if device.type == "cuda" else 64)
    num_seqs = min(num_seqs, _max_step_tokens(arguments, device))
    if bytes_per_sequence:
        num_seqs = max(min(num_seqs, budget // 2 // bytes_per_sequence), 1)
    state_bytes, block_bytes = num_seqs * bytes_per_sequence, block_size * bytes_per_token
    if block_bytes:
        num_blocks = (budget - state_bytes) // block_bytes
    else:
        num_blocks = num_seqs * -(-wanted // block_size)
    if num_blocks < 1:
        raise LoadError(
            f"{budget} bytes are left for the KV cache, too few for one block of {block_bytes}; "
            "raise kv_cache_memory_bytes or gpu_memory_utilization, or use a smaller model"
        )
    context_length = min(wanted, num_blocks * block_size)
    if context_length < wanted:
        log.warning(
            "the context is %d tokens, not %d, because the KV cache holds no more in %d MiB; "
            "raise kv_cache_memory_bytes for a longer one",
            *(context_length, wanted, budget >> 20),
        )
    elif wanted < (config.settings.max_model_len or 0):
        log.warning("max_model_len is cut to %d, the longest that the checkpoint declares", wanted)
    return Capacity(num_blocks, num_seqs, context_length, state_bytes + num_blocks * block_bytes)


def _max_idle_blocks(
    config: ModelConfig, arguments: Arguments, device: torch.device, capacity: Capacity
) -> int:
    if config.settings.enable_prefix_caching is False:
        return 0
    # Old prefixes alone should not commit all of a budget that nobody asked for.
    is_committed = device.type != "cpu" or arguments.kv_cache_memory_bytes
    return capacity.num_blocks if is_committed else max(capacity.num_blocks // 4, 1)


def _paged_runner(
    model: PreTrainedModel,
    adapters: Adapters,
    specs: list[LayerSpec],
    capacity: Capacity,
    arguments: Arguments,
) -> PagedRunner:
    try:
        cache = KVCache(specs, capacity.num_blocks, arguments.block_size, model.device)
    except RuntimeError as error:
        raise LoadError(
            f"a KV cache of {capacity.num_bytes} bytes does not fit on {model.device}; "
            "lower kv_cache_memory_bytes"
        ) from error
    return PagedRunner(model, adapters, cache)


def _weight_bytes(model: PreTrainedModel) -> int:
    return sum(tensor.nbytes for tensor in chain(model.parameters(), model.buffers()))
