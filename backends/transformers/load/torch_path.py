"""Loads transformers' own model, and builds the fastest runner that gives its own logits."""

import logging
from dataclasses import replace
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
from ..run.attention import KVCache, LayerSpec
from ..run.lora import Adapters
from ..run.media import MediaProcessor
from ..run.paged import DecodeKernel, PagedRunner
from ..run.torch_runner import TorchRunner
from ..run.unpaged import UnpagedRunner
from .arguments import Arguments
from .capacity import Budget, Capacity, gpu_budget, host_budget, plan_capacity, wanted_context
from .compiled import QUANTIZED_FORMATS, choose_variant
from .fused_layer import fuse_layers
from .fused_norm import fuse_norms
from .linears import compile_linears, openmp_fork
from .model import Complete, load_model
from .probe import Probe

log = logging.getLogger(__name__)

AUTO_CLASSES = ("AutoModelForMultimodalLM", "AutoModelForImageTextToText", "AutoModelForCausalLM")


@torch.no_grad()
def load_on_torch(config: ModelConfig, arguments: Arguments) -> tuple[TorchRunner, Capacity]:
    model = load_model(Complete(_auto_class(config)), config)
    adapters = Adapters(model, {name: each.read() for name, each in stage_loras(config).items()})
    kernels = _cpu_kernels(config, arguments, model)
    probe = Probe(model, adapters)
    if specs := probe.enable_paging(wanted_context(config)):
        if not adapters.names:  # They hook the layers' own parts.
            fuse_layers(model)
        budget = _budget(config, arguments, model.device)
        per_token = sum(spec.bytes_per_token for spec in specs)
        capacity = plan_capacity(config, arguments, budget, bytes_per_token=per_token)
        cache = _allocate(specs, capacity, model.device)
        runner = PagedRunner(model, adapters, cache, _decode_kernel(probe, specs, model))
    else:
        budget = _budget(config, arguments, model.device)
        capacity = plan_capacity(config, arguments, budget, *probe.unpaged_cache_bytes())
        runner = UnpagedRunner(model, adapters, resumes_prompts=probe.resumes_prompts())
        if not probe.interleaves():
            log.info("requests wait for each other, as the model keeps state outside its cache")
            capacity = replace(capacity, max_num_seqs=1)

    fuse_norms(model)
    format = QUANTIZED_FORMATS.get(config.settings.quantization or "")
    runner.weight_bytes = compile_linears(model, kernels, format) if kernels else 0
    runner.weight_bytes += sum(each.nbytes for each in chain(model.parameters(), model.buffers()))
    runner.vocab_size = probe.vocab_size
    runner.media = MediaProcessor(config, model)
    adapters.attach()
    if isinstance(runner, PagedRunner) and not config.settings.enforce_eager:
        _capture_graphs(runner, capacity)
    return runner, capacity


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


def _cpu_kernels(
    config: ModelConfig, arguments: Arguments, model: PreTrainedModel
) -> Kernels | None:
    """The kernels for the model's linear layers, if they can serve it."""
    quantization = config.settings.quantization
    try:
        if model.device.type != "cpu" or model.dtype != torch.float32:
            raise Unavailable(f"the model runs on {model.device.type} in {model.dtype}")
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


def _budget(config: ModelConfig, arguments: Arguments, device: torch.device) -> Budget:
    if device.type != "cuda":
        budget = host_budget(config, arguments)
        return budget if device.type == "cpu" else replace(budget, is_committed=True)
    torch.cuda.empty_cache()
    free, total = torch.cuda.mem_get_info(device)
    used, utilization = torch.cuda.memory_reserved(device), config.settings.gpu_memory_utilization
    num_bytes = arguments.kv_cache_memory_bytes or gpu_budget(free, total, used, utilization)
    return Budget(num_bytes, is_committed=True, is_gpu=True)


def _allocate(specs: list[LayerSpec], capacity: Capacity, device: torch.device) -> KVCache:
    try:
        return KVCache(specs, capacity.num_blocks, capacity.block_size, device)
    except RuntimeError as error:
        raise capacity.too_large_for(str(device)) from error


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
