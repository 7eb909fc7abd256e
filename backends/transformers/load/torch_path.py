"""Loads transformers' own model, and builds the fastest runner that gives its own logits."""

import logging
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from itertools import chain
from typing import Any

import msgspec
import torch
import transformers
from transformers import PreTrainedModel

from ....common.config.schema import ModelConfig
from ....common.errors import LoadError
from ...shared.lora import stage_loras
from .. import private
from ..kernels.cpu.library import Kernels, Unavailable
from ..kernels.cpu.sparse_decode import SparseDecode
from ..run.kv_cache import KVCache
from ..run.lora import LoraAdapters
from ..run.media import MediaProcessor
from ..run.paged import AttentionKernel, PagedRunner
from ..run.recurrent import StateCache
from ..run.torch_runner import TorchRunner
from ..run.unpaged import UnpagedRunner
from . import cuda
from .arguments import Arguments
from .capacity import (
    Budget,
    Capacity,
    Footprint,
    gpu_budget,
    host_budget,
    plan_capacity,
    step_size,
    wanted_context,
)
from .compiled import QUANTIZED_FORMATS, choose_variant
from .encoder_decoder import build_encoder_decoder
from .fused_layer import FusedLayer, fuse_layers
from .fused_norm import fuse_norms
from .layout import Layout
from .linears import compile_linears, openmp_fork
from .model import Complete, load_model
from .probe import Probe

log = logging.getLogger(__name__)

AUTO_CLASSES = ("AutoModelForMultimodalLM", "AutoModelForImageTextToText", "AutoModelForCausalLM")


@torch.no_grad()
def load_on_torch(config: ModelConfig, arguments: Arguments) -> tuple[TorchRunner, Capacity]:
    model = load_model(Complete(generation_class(config)), config)
    adapters = LoraAdapters(
        model, {name: each.read() for name, each in stage_loras(config).items()}
    )
    kernels = choose_cpu_kernels(config, arguments, model.device, model.dtype)
    if model.device.type == "cuda":
        # cuDNN's attention plans again for each new length, which takes longer than the step.
        torch.backends.cuda.enable_cudnn_sdp(False)
    if model.config.is_encoder_decoder:
        runner, capacity = build_encoder_decoder(config, arguments, model, adapters, _plan)
    else:
        runner, capacity = _build_decoder_only(config, arguments, model, adapters)

    fuse_norms(model)
    format = QUANTIZED_FORMATS.get(config.settings.quantization or "")
    runner.weight_bytes = compile_linears(model, kernels, format) if kernels else 0
    runner.weight_bytes += sum(each.nbytes for each in chain(model.parameters(), model.buffers()))
    adapters.attach()
    if isinstance(runner, PagedRunner) and runner.device.type == "cuda" and runner.kernel:
        cuda.warm_up(runner, capacity, has_graphs=not config.settings.enforce_eager)
    return runner, capacity


def _build_decoder_only(
    config: ModelConfig, arguments: Arguments, model: PreTrainedModel, adapters: LoraAdapters
) -> tuple[TorchRunner, Capacity]:
    media = MediaProcessor(config, model)
    probe = Probe(model, adapters, media)
    plan = partial(_plan, config, arguments, model)
    if layout := probe.enable_paging():
        attention, layer_class = _choose_kernels(probe, layout, model)
        if not adapters.names:  # They hook the layers' own parts.
            fuse_layers(model, layer_class)
        trial = partial(probe.trial_runner, layout, num_blocks=1)
        capacity = plan(layout.footprint, lambda size: cuda.run_step(trial(size), size))
        caches = _allocate(layout, capacity, model.device)
        runner = PagedRunner(model, adapters, *caches, attention)
    else:
        footprint, unpaged = probe.unpaged_footprint(), UnpagedRunner(model, adapters)
        capacity = plan(footprint, partial(cuda.run_step, unpaged))
        runner = UnpagedRunner(model, adapters, resumes_prompts=probe.resumes_prompts())
        if not probe.interleaves():
            log.info("requests wait for each other, as the model keeps state outside its cache")
            capacity = replace(capacity, max_num_seqs=1)
    runner.vocab_size = probe.vocab_size
    runner.media = media
    return runner, capacity


def generation_class(config: ModelConfig) -> Any:
    """The loader that builds the whole model, with its encoders for media if it has any."""
    try:
        hf_config = transformers.AutoConfig.from_pretrained(
            config.checkpoint.path, trust_remote_code=config.settings.trust_remote_code
        )
    except (OSError, ValueError) as error:
        raise LoadError(f"transformers cannot load {config.name}: {error}") from error
    remote = getattr(hf_config, "auto_map", {})
    for name in ("AutoModelForSeq2SeqLM",) if hf_config.is_encoder_decoder else AUTO_CLASSES:
        if name in remote or private.has_model_for(getattr(transformers, name), hf_config):
            return getattr(transformers, name)
    if hf_config.is_encoder_decoder:
        raise LoadError(
            f"{config.name} is an encoder-decoder model ({hf_config.model_type}) whose encoder "
            "does not read text; keep it on one of LocalAI's own backends"
        )
    raise LoadError(f"transformers has no text generation model of type {hf_config.model_type!r}")


def choose_cpu_kernels(
    config: ModelConfig, arguments: Arguments, device: torch.device, dtype: torch.dtype
) -> Kernels | None:
    """The kernels for the model's linear layers, if they can serve it."""
    quantization = config.settings.quantization
    try:
        if device.type != "cpu" or dtype != torch.float32:
            raise Unavailable(f"the model runs on {device.type} in {dtype}")
        if quantization in QUANTIZED_FORMATS:  # It has always overruled `pack_weights`.
            arguments = msgspec.structs.replace(arguments, pack_weights=True)
        return Kernels(choose_variant(arguments), torch.get_num_threads(), openmp_fork())
    except Unavailable as reason:
        if quantization in QUANTIZED_FORMATS:
            raise LoadError(
                f"quantization {quantization} needs the CPU kernels and, for this model, float32, "
                f"but {reason}; use bnb_8bit or bnb_4bit instead"
            ) from None
        return None


def _plan(
    config: ModelConfig,
    arguments: Arguments,
    model: PreTrainedModel,
    footprint: Footprint,
    run_step: Callable[[int], object],
) -> Capacity:
    """`run_step` runs the largest step that a given number of tokens allows."""
    if model.device.type != "cuda":
        budget = host_budget(config, arguments)
        budget = budget if model.device.type == "cpu" else replace(budget, is_committed=True)
        return plan_capacity(config, arguments, budget, footprint)
    if not (num_bytes := arguments.kv_cache_memory_bytes):
        num_tokens, num_seqs = step_size(config, arguments, is_gpu=True)
        context = wanted_context(config)
        num_tokens = min(num_tokens, context)
        memory = cuda.measure_gpu(model, partial(run_step, num_tokens))
        # Blocks are whole, and a window may lie across one more.
        slack = 3 * arguments.block_size
        one = footprint.of_sequence(context + slack, num_tokens + slack)
        if footprint.per_state or footprint.per_sequence:
            one *= 2  # States may take half of the budget.
        num_bytes = gpu_budget(memory, one, num_seqs * one, config.settings.gpu_memory_utilization)
    budget = Budget(num_bytes, is_committed=True, is_gpu=True)
    return plan_capacity(config, arguments, budget, footprint)


def _allocate(
    layout: Layout, capacity: Capacity, device: torch.device
) -> tuple[KVCache, StateCache | None]:
    try:
        return layout.allocate(
            device,
            block_size=capacity.block_size,
            num_blocks=capacity.num_blocks,
            num_window_blocks=capacity.num_window_blocks,
            num_states=capacity.num_states,
        )
    except RuntimeError as error:
        raise capacity.too_large_for(str(device)) from error


def _choose_kernels(
    probe: Probe, layout: Layout, model: PreTrainedModel
) -> tuple[AttentionKernel | None, type[FusedLayer]]:
    """The device's attention kernel, if it has one, and its kind of fused layer."""
    if model.device.type == "cpu":
        is_float32 = all(spec.dtype == torch.float32 for spec in layout.attention)
        return AttentionKernel(SparseDecode) if is_float32 else None, FusedLayer
    if model.device.type == "cuda" and (kernels := cuda.triton_kernels(probe, layout, model)):
        return kernels
    return None, FusedLayer
