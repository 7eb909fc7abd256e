"""Loads transformers' own model, and builds the fastest runner that gives its own logits."""

import logging
from dataclasses import replace
from functools import partial
from typing import Any

import torch
import transformers
from transformers import PreTrainedModel

from .....common.config.rope import has_dynamic_rope
from .....common.config.schema import ModelConfig
from .....common.errors import LoadError
from ....shared.lora import NeedsPeft, read_loras
from ...loop.arguments import Arguments
from ...loop.assembly import LoadedModel
from ...loop.capacity import Capacity
from .. import private
from ..lora import LoraAdapters
from ..media.load import load_processor
from ..media.processor import MediaProcessor, modalities
from ..model import Complete, load_model
from ..paged.fused_layer import FusedLayer, fuse_layers
from ..paged.kv_cache import KVCache
from ..paged.layout import Layout
from ..paged.recurrent import StateCache
from ..paged.runner import AttentionKernel, PagedRunner
from ..paged.sparse_decode import SparseDecode
from ..stored.load import choose_kernels, load_stored
from ..unpaged import UnpagedRunner
from . import cuda
from .budget import plan_on_device
from .dynamic_rope import forget_lengths
from .encoder_decoder import build_encoder_decoder
from .fused_norm import fuse_norms
from .probe import Probe

log = logging.getLogger(__name__)

AUTO_CLASSES = ("AutoModelForMultimodalLM", "AutoModelForImageTextToText", "AutoModelForCausalLM")


@torch.no_grad()
def load_on_torch(config: ModelConfig, arguments: Arguments) -> LoadedModel:
    auto_class = generation_class(config)
    if kernels := choose_kernels(config, arguments):
        model = load_stored(auto_class, config, kernels)
    else:
        model = load_model(Complete(auto_class), config)
    adapters = _load_adapters(config, model)
    if model.device.type == "cuda":
        # cuDNN's attention plans again for each new length, which takes longer than the step.
        torch.backends.cuda.enable_cudnn_sdp(False)

    def finish_layers() -> None:
        """After every trial against the model's own logits."""
        fuse_norms(model)
        adapters.attach()

    if model.config.is_encoder_decoder:
        finish_layers()
        return build_encoder_decoder(config, arguments, model, adapters)
    processor = load_processor(config) if modalities(model) else None
    media = MediaProcessor(config, model, processor, adapters)
    probe = Probe(model, adapters, media)
    plan = partial(plan_on_device, config, arguments, model)
    if is_dynamic := has_dynamic_rope(config.checkpoint):
        log.info("the model takes the unpaged path, because it has dynamic RoPE")
        forget_lengths(model)
    elif layout := probe.enable_paging():
        attention, layer_class = _choose_attention(probe, layout, model)
        if not adapters.names:  # They hook the layers' own parts.
            fuse_layers(model, layer_class)
        finish_layers()
        trial = partial(probe.trial_runner, layout, num_blocks=1)
        capacity = plan(layout.cache_spec, lambda size: cuda.run_step(trial(size), size))
        caches = _allocate(layout, capacity, model.device)
        runner = PagedRunner(model, adapters, *caches, attention, probe.num_logits)
        if model.device.type == "cuda" and attention:
            runner = cuda.warm_up(runner, capacity, has_graphs=not config.settings.enforce_eager)
        return LoadedModel(runner, capacity, media)
    resumes_prompts, interleaves = not is_dynamic and probe.resumes_prompts(), probe.interleaves()
    finish_layers()
    runner = UnpagedRunner(model, adapters, probe.num_logits, resumes_prompts=resumes_prompts)
    capacity = plan(probe.unpaged_cache_spec(), partial(cuda.run_step, runner))
    if not interleaves:
        log.info("requests wait for each other, as the model keeps state outside its cache")
        capacity = replace(capacity, max_num_seqs=1)
    return LoadedModel(runner, capacity, media)


def _load_adapters(config: ModelConfig, model: PreTrainedModel) -> LoraAdapters:
    try:
        return LoraAdapters(model, read_loras(config))
    except NeedsPeft:
        from ..peft_adapters import PeftAdapters

        return PeftAdapters(model, config.adapters)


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


def _choose_attention(
    probe: Probe, layout: Layout, model: PreTrainedModel
) -> tuple[AttentionKernel | None, type[FusedLayer]]:
    """The device's attention kernel, if it has one, and its kind of fused layer."""
    if model.device.type == "cpu":
        is_float32 = all(spec.dtype == torch.float32 for spec in layout.attention)
        return AttentionKernel(SparseDecode) if is_float32 else None, FusedLayer
    if model.device.type == "cuda" and (kernels := cuda.triton_kernels(probe, layout, model)):
        return kernels
    return None, FusedLayer
