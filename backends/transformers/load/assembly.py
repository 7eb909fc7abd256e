"""Loads a generative model and builds the fastest stepper that gives its own answers."""

import logging
from dataclasses import dataclass, replace
from itertools import chain
from typing import Any

import torch
import transformers
from transformers import PreTrainedModel

from ....common.config.schema import ModelConfig
from ....common.errors import LoadError
from ...shared.lora import stage_adapters
from .. import private
from ..kernels.cpu.sparse_decode import SparseDecode
from ..run.attention import KVCache, LayerSpec
from ..run.lora import Adapters
from ..run.paged import DecodeKernel, PagedRunner
from ..run.stepper import Stepper
from ..run.unpaged import UnpagedRunner
from ..schedule.blocks import BlockPool
from ..schedule.scheduler import Scheduler, StepLimits
from . import gemm
from .arguments import Arguments
from .capacity import Capacity, plan_capacity, wanted_context
from .dense import shorten_layers
from .layers import find_linear_groups, fuse_norms, pack_linears
from .model import INT8, load_model
from .probe import Probe

log = logging.getLogger(__name__)

MAX_LOGIT_BYTES = 64 << 20
AUTO_CLASSES = ("AutoModelForMultimodalLM", "AutoModelForImageTextToText", "AutoModelForCausalLM")


@dataclass(frozen=True, slots=True)
class Assembly:
    stepper: Stepper
    context_length: int
    vocab_size: int
    hidden_size: int
    memory: dict[str, int]


@torch.no_grad()
def assemble(config: ModelConfig, arguments: Arguments) -> Assembly:
    model = load_model(_auto_class(config), config)
    adapters = Adapters(model, {name: each.read() for name, each in stage_adapters(config).items()})
    packs_weights = _can_pack(config, arguments, model)
    probe = Probe(model, adapters)
    if specs := probe.enable_paging(wanted_context(config)):
        if not adapters.names:  # They hook the layers' own parts.
            shorten_layers(model)
        costs = 0, sum(spec.bytes_per_token for spec in specs)
        capacity = plan_capacity(config, arguments, model.device, *costs)
        cache = _allocate(specs, capacity, arguments, model.device)
        runner = PagedRunner(model, adapters, cache, _decode_kernel(probe, specs, model))
    else:
        capacity = plan_capacity(config, arguments, model.device, *probe.plain_cache_bytes())
        runner = UnpagedRunner(model, adapters, resumes_prompts=probe.resumes_prompts())
        if not probe.interleaves():
            log.info("requests wait for each other, as the model keeps state outside its cache")
            capacity = replace(capacity, max_num_seqs=1)
        if arguments.num_speculative_tokens:
            log.warning("ignoring 'num_speculative_tokens': the plain path cannot undo a guess")

    fuse_norms(model)
    linear_groups = find_linear_groups(model) if packs_weights else []
    weight_bytes = pack_linears(model, linear_groups, int8=config.settings.quantization == INT8)
    weight_bytes += sum(tensor.nbytes for tensor in chain(model.parameters(), model.buffers()))
    adapters.attach()
    if isinstance(runner, PagedRunner) and not config.settings.enforce_eager:
        _capture_graphs(runner, capacity)

    limits = StepLimits(
        max_num_seqs=capacity.max_num_seqs,
        max_tokens=capacity.max_step_tokens,
        max_logit_rows=MAX_LOGIT_BYTES // (4 * probe.vocab_size),
        splits_prompts=runner.resumes_prompts
        and config.settings.enable_chunked_prefill is not False,
        splits_media=bool(specs),
    )
    max_idle = capacity.max_idle_blocks if specs else 0
    scheduler = Scheduler(BlockPool(capacity.num_blocks, arguments.block_size, max_idle), limits)
    stepper = Stepper(
        scheduler, runner, can_guess=bool(specs), num_lookup_tokens=arguments.num_speculative_tokens
    )
    memory = {"weights": weight_bytes, "kv_cache": capacity.num_bytes}
    return Assembly(stepper, capacity.context_length, probe.vocab_size, probe.hidden_size, memory)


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
        if name in remote or private.has_model_for(getattr(transformers, name), hf_config):
            return getattr(transformers, name)
    raise LoadError(f"transformers has no text generation model of type {hf_config.model_type!r}")


def _can_pack(config: ModelConfig, arguments: Arguments, model: PreTrainedModel) -> bool:
    is_possible = (
        model.device.type == "cpu" and model.dtype == torch.float32 and gemm.is_available()
    )
    if config.settings.quantization != INT8:
        return is_possible and arguments.pack_weights
    if not is_possible:
        raise LoadError("quantization int8 needs an x86 CPU and float32; use bnb_8bit elsewhere")
    return True


def _allocate(
    specs: list[LayerSpec], capacity: Capacity, arguments: Arguments, device: torch.device
) -> KVCache:
    try:
        return KVCache(specs, capacity.num_blocks, arguments.block_size, device)
    except RuntimeError as error:
        raise LoadError(
            f"a KV cache of {capacity.num_bytes} bytes does not fit on {device}; "
            "lower kv_cache_memory_bytes"
        ) from error


def _decode_kernel(
    probe: Probe, specs: list[LayerSpec], model: PreTrainedModel
) -> DecodeKernel | None:
    if model.device.type == "cpu":
        return SparseDecode if all(spec.dtype == torch.float32 for spec in specs) else None
    if model.device.type != "cuda":
        return None
    try:
        from ..kernels.cuda.triton_decode import TritonDecode

        if probe.agrees(specs, TritonDecode.for_chunks):
            return TritonDecode.for_chunks
        reason = "it changes the logits"
    except Exception as error:  # Triton may be absent, or lack a compiler or support for this GPU.
        reason = repr(error)
    log.warning("decoding without the Triton kernel or CUDA graphs, which is slower: %s", reason)
    return None


def _capture_graphs(runner: PagedRunner, capacity: Capacity) -> None:
    if runner.device.type != "cuda" or runner.decode_kernel is None:
        return
    from ..run.graphs import CudaCapture

    runner.capture_graphs(CudaCapture(), capacity.max_num_seqs, capacity.context_length)
