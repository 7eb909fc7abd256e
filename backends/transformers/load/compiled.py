"""Loads a dense decoder for the compiled step, without importing torch or transformers."""

import logging
import os
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import msgspec

from ....common.cache import cache_key, read_entry, write_entry
from ....common.config.schema import ModelConfig, Settings
from ....common.errors import LoadError
from ..kernels.cpu.abi import PAGE, Format
from ..kernels.cpu.decoder import Blueprint, Decoder, Weights, layer_bytes_per_token
from ..kernels.cpu.library import Kernels, Unavailable, library_path, supported_variants
from ..run.compiled import CompiledRunner
from .arguments import Arguments, warn_unused
from .capacity import Capacity, Footprint, host_budget, plan_capacity
from .conversion import convert_weights
from .cores import count_threads
from .families import FAMILIES
from .weights import arrange_weights, find_embedding, map_tensors, weight_files

log = logging.getLogger(__name__)

QUANTIZED_FORMATS = {"int8": Format.INT8, "int4": Format.INT4}
HALF_FORMATS = {"float16": Format.F16, "bfloat16": Format.BF16}
DTYPE_NAMES = {Format.F32: "float32", Format.F16: "float16", Format.BF16: "bfloat16"}
GPU_FILES = ("/dev/nvidiactl", "/dev/kfd", "/dev/dxg", "/dev/nvhost-gpu")
Verdict = Blueprint | str


def choose_variant(arguments: Arguments) -> str:
    """The instruction set to use. Raises `Unavailable` if the kernels are off or cannot run."""
    wanted = "auto" if arguments.cpu_kernels is True else arguments.cpu_kernels or "off"
    if wanted == "off" or not arguments.pack_weights:
        raise Unavailable("cpu_kernels is off" if wanted == "off" else "pack_weights is false")
    supported = supported_variants()
    if wanted not in ("auto", *supported):
        raise LoadError(
            f"cpu_kernels is {wanted!r}; on this machine choose from "
            f"{', '.join(['auto', *supported, 'off'])}"
        )
    return supported[0] if wanted == "auto" else wanted


def check_eligible(config: ModelConfig) -> None:
    """Raise `Unavailable` for the reasons that the configuration alone gives."""
    hf_config, quantization = config.checkpoint.hf_config, config.settings.quantization
    if (model_type := hf_config.get("model_type")) not in FAMILIES:
        raise Unavailable(f"the compiled step does not cover {model_type} models")
    layer_types = set(hf_config.get("layer_types") or ())
    if layer_types & {"mamba", "linear_attention"} or hf_config.get("num_local_experts"):
        raise Unavailable("the compiled step does not cover recurrent layers or experts")
    if config.adapters:
        raise Unavailable("it has LoRA adapters")
    if "quantization_config" in hf_config:
        raise Unavailable("its checkpoint is quantized")
    if quantization not in (None, *QUANTIZED_FORMATS):
        raise Unavailable(f"quantization is {quantization}")
    if config.settings.trust_remote_code and "auto_map" in hf_config:
        raise Unavailable("trust_remote_code selects the checkpoint's own code")


def runs_on_cpu(config: ModelConfig, arguments: Arguments) -> bool:
    """torch takes seconds to import, so it is asked only if the machine may have a GPU."""
    if arguments.device == "auto":
        may_have_gpu = sys.platform == "darwin" or any(map(os.path.exists, GPU_FILES))
        if config.settings.main_gpu == "cpu" or not may_have_gpu:
            return True
    elif arguments.device == "cpu":
        return True
    from .model import pick_device

    return pick_device(config).type == "cpu"


def load_compiled(config: ModelConfig, arguments: Arguments) -> tuple[CompiledRunner, Capacity]:
    """Raises `Unavailable` if the model must run on torch."""
    check_eligible(config)
    folder, settings = Path(config.checkpoint.path), config.settings
    hf_config = config.checkpoint.hf_config
    kernels = Kernels(choose_variant(arguments), count_threads(settings.threads))
    inputs = [*weight_files(folder), *_own_code(kernels)]
    blueprint = _find_blueprint(folder, kernels, cache_key("blueprint", inputs, hf_config))
    family = FAMILIES[hf_config["model_type"]]
    weights = arrange_weights(map_tensors(folder), family, blueprint)

    stored = {group[0].format for group in weights.projections}
    dtype = settings.dtype or DTYPE_NAMES[min(stored)]
    if (format := _target_format(settings, stored)) is not None:
        key = cache_key("weights", inputs, hf_config, format.name)
        weights = convert_weights(kernels, blueprint, weights, format, key)
        # A new mapping for the embeddings, so that the pages read for converting are let go.
        weights = replace(weights, embedding=find_embedding(map_tensors(folder), family))
    if settings.dtype == "bfloat16" and kernels.variant == "avx512_bf16":
        weights = _with_bf16_dot(weights)

    cache_format = Format.F32 if dtype == "float32" else Format.F16
    capacity = plan_capacity(
        config,
        _with_whole_pages(arguments),
        host_budget(config, arguments),
        _footprint(blueprint, cache_format),
    )
    try:
        decoder = Decoder(
            kernels,
            blueprint,
            weights,
            cache_format=cache_format,
            num_blocks=capacity.num_blocks,
            block_size=capacity.block_size,
            num_window_blocks=capacity.num_window_blocks,
        )
    except (OSError, OverflowError) as error:
        raise capacity.too_large_for("cpu") from error
    warn_unused(settings, "cpu")
    log.info(
        "the model runs on the compiled step: %s kernels, %d threads, %s weights, a %s KV cache",
        *(kernels.variant, kernels.num_threads),
        *(settings.quantization or DTYPE_NAMES[format or min(stored)], DTYPE_NAMES[cache_format]),
    )
    return CompiledRunner(decoder, dtype), capacity


def _own_code(kernels: Kernels) -> list[Path]:
    """What is cached also depends on these files, which change between versions of a checkout."""
    engine = Path(__file__).parent.parent
    sources = [*engine.glob("load/*.py"), *engine.glob("kernels/cpu/*.py")]
    return [library_path(kernels.variant), *sources]


def _target_format(settings: Settings, stored: set[Format]) -> Format | None:
    """The format to convert the weights to, or None to compute with them as they are stored."""
    if settings.quantization:
        return QUANTIZED_FORMATS[settings.quantization]
    return HALF_FORMATS.get(settings.dtype or "") if stored == {Format.F32} else None


def _footprint(blueprint: Blueprint, cache_format: Format) -> Footprint:
    per_layer, windows = layer_bytes_per_token(blueprint, cache_format), blueprint.windows
    return Footprint(
        per_token=windows.count(0) * per_layer,
        per_window_token=(len(windows) - windows.count(0)) * per_layer,
        window=max(windows),
    )


def _find_blueprint(folder: Path, kernels: Kernels, key: str) -> Blueprint:
    try:
        verdict = msgspec.json.decode(read_entry(key) or b"", type=Verdict)
    except msgspec.DecodeError:
        log.info("checking the compiled step against transformers, once for this checkpoint")
        verdict = _examine(folder, kernels)
        write_entry(key, msgspec.json.encode(verdict))
    if isinstance(verdict, str):
        raise Unavailable(verdict)
    return verdict


def _examine(folder: Path, kernels: Kernels) -> Verdict:
    """In a process of its own, which takes torch's memory with it, unless torch is here already."""
    if "torch" in sys.modules:
        from .examination import examine

        try:
            return examine(folder, kernels)
        except Exception as error:  # The torch path will load it, or say better what is wrong.
            raise Unavailable(f"checking the compiled step failed: {error!r}") from error
    command = [sys.executable, "-P", "-m", f"{__package__}.examination"]
    command += [str(folder), kernels.variant, str(kernels.num_threads)]
    result = subprocess.run(command, capture_output=True)
    if result.returncode:
        cause = result.stderr.decode(errors="replace").strip().rpartition("\n")[2]
        raise Unavailable(f"checking the compiled step failed: {cause or result.returncode}")
    return msgspec.json.decode(result.stdout.rpartition(b"\n")[2], type=Verdict)


def _with_bf16_dot(weights: Weights) -> Weights:
    projections = [
        tuple(replace(m, format=Format.BF16_DOT) if m.format == Format.BF16 else m for m in group)
        for group in weights.projections
    ]
    return replace(weights, projections=projections)


def _with_whole_pages(arguments: Arguments) -> Arguments:
    size = -(-arguments.block_size // PAGE) * PAGE
    if size != arguments.block_size:
        log.warning(
            "block_size is raised to %d: the compiled step needs a multiple of %d", size, PAGE
        )
    return msgspec.structs.replace(arguments, block_size=size)
