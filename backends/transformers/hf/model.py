"""Picks the device and dtype, and loads a checkpoint there. Every task starts here."""

import logging
import re
import sys
from dataclasses import dataclass
from typing import Any

import torch
import transformers
from safetensors import SafetensorError
from transformers import BitsAndBytesConfig, PreTrainedModel

from ....common.config.schema import ModelConfig, Settings
from ....common.errors import LoadError
from ...shared.tensors import dtype_name
from ..loop.arguments import warn_unused
from ..loop.cores import count_threads
from ..weights.store import QUANTIZATIONS
from ..weights.tensor import Unavailable

log = logging.getLogger(__name__)

BNB_4BIT = ("bnb_4bit", "bitsandbytes")
BNB_8BIT = "bnb_8bit"
OVERFLOWS_FLOAT16 = re.compile(r"t5|^gemma[23]|^glm4v?$")
"""The families whose activations pass 65,504."""
QUANTIZER_PACKAGES = {
    "awq": "gptqmodel",
    "gptq": "gptqmodel and optimum",
    "compressed-tensors": "compressed-tensors",
}


@dataclass(frozen=True, slots=True)
class Complete:
    """Wraps an auto class to refuse a checkpoint whose gaps transformers would fill at random."""

    auto_class: Any

    def from_pretrained(self, path: str, **arguments: Any) -> PreTrainedModel:
        model, report = self.auto_class.from_pretrained(
            path, output_loading_info=True, ignore_mismatched_sizes=True, **arguments
        )
        is_bare = model.base_model is model  # Its own pooler then goes unused.
        missing = [k for k in report["missing_keys"] if not (is_bare and k.startswith("pooler."))]
        if missing:
            raise ValueError(
                f"as a {type(model).__name__} it lacks the weights {', '.join(sorted(missing)[:3])}"
                "; download it again if it is incomplete, or else correct `type` or the option task"
            )
        if misshapen := sorted(report["mismatched_keys"]):
            name, found, expected = misshapen[0]
            raise ValueError(
                f"{name} has the shape {list(found)}, where config.json makes it {list(expected)}; "
                "use the config.json that belongs to these weights"
            )
        return model


def pick_device(config: ModelConfig) -> torch.device:
    """`device` if it is given, else the GPU that `main_gpu` names, else the best there is."""
    if (name := config.engine_args.get("device", "auto")) != "auto":
        return _named_device(str(name), "device")
    main_gpu = config.settings.main_gpu
    if main_gpu == "cpu":
        return torch.device("cpu")
    if torch.cuda.is_available():
        name = main_gpu or "0"
        return _named_device(f"cuda:{name}" if name.isdecimal() else name, "main_gpu")
    return torch.device("mps" if torch.backends.mps.is_available() else "cpu")


def pick_dtype(config: ModelConfig, device: torch.device) -> torch.dtype:
    """`dtype` if it is given, else the checkpoint's own where the device is fast in it."""
    if config.settings.dtype:
        return getattr(torch, config.settings.dtype)
    hf_config = config.checkpoint.hf_config
    stored = hf_config.get("dtype") or hf_config.get("torch_dtype")
    wants_half = config.settings.f16 or stored in ("bfloat16", "float16")
    if device.type == "cpu":
        # Without these instructions a CPU emulates bfloat16, several times slower than float32.
        has_bf16 = torch.cpu._is_avx512_bf16_supported() or torch.cpu._is_amx_tile_supported()
        return torch.bfloat16 if wants_half and has_bf16 else torch.float32
    if not wants_half:
        return torch.float32
    has_bf16 = device.type != "cuda" or torch.cuda.is_bf16_supported(including_emulation=False)
    types = (each.get("model_type", "") for each in (hf_config, config.checkpoint.text_config))
    if any(map(OVERFLOWS_FLOAT16.search, types)):
        return torch.bfloat16 if has_bf16 else torch.float32
    return torch.bfloat16 if has_bf16 and stored != "float16" else torch.float16


def load_model(auto_class: Any, config: ModelConfig, **overrides: Any) -> PreTrainedModel:
    """The checkpoint in evaluation mode; its `device` and `dtype` say where it went.

    `overrides` go to `auto_class.from_pretrained`.
    """
    device = pick_device(config)
    dtype = overrides.get("dtype") or pick_dtype(config, device)
    prepare_process(config.settings, device)
    is_spread = device.type == "cuda" and _num_gpus_wanted(config.settings) > 1
    arguments: dict[str, Any] = {
        "dtype": dtype,
        "device_map": "auto" if is_spread else {"": device},
        "trust_remote_code": config.settings.trust_remote_code,
        "use_kernels": False,
    }
    if quantization := _quantization_config(config, dtype):
        arguments["quantization_config"] = quantization
    if attention := config.engine_args.get("attn_implementation"):
        arguments["attn_implementation"] = attention
    try:
        model = auto_class.from_pretrained(config.checkpoint.path, **arguments | overrides)
    except (torch.OutOfMemoryError, MemoryError) as error:
        raise LoadError(
            f"{config.name} does not fit in the memory of {device}; use a smaller model or dtype, "
            "or set quantization"
        ) from error
    except ImportError as error:
        raise _missing_package(config, error) from error
    except (OSError, ValueError, KeyError, RuntimeError, SafetensorError, Unavailable) as error:
        raise LoadError(f"transformers cannot load {config.name}: {error}") from error
    log.info("loaded %s on %s in %s", type(model).__name__, device, dtype_name(dtype))
    return model.eval().requires_grad_(False)


def prepare_process(settings: Settings, device: torch.device) -> None:
    """Apply the settings that are global to torch, and name those that have no effect here."""
    transformers.logging.disable_progress_bar()
    torch.set_num_threads(count_threads(settings.threads))
    if device.type == "cuda":
        torch.cuda.set_device(device)
    warn_unused(settings, device.type)


def _missing_package(config: ModelConfig, error: ImportError) -> LoadError:
    method = (config.checkpoint.hf_config.get("quantization_config") or {}).get("quant_method")
    if method is None:
        return LoadError(f"transformers needs another package for {config.name}: {error}")
    needs = QUANTIZER_PACKAGES.get(method) or f"what it asks for ({error})"
    return LoadError(
        f"{config.name} is quantized with {method}, which transformers reads only with another "
        f"package; install {needs} in {sys.prefix}, or serve it with the vllm or sglang engine"
    )


def _num_gpus_wanted(settings: Settings) -> int:
    return (settings.tensor_parallel_size or 1) * (settings.pipeline_parallel_size or 1)


def _named_device(name: str, setting: str) -> torch.device:
    try:
        device = torch.device(name)
        return torch.empty(1, device=device).device
    except (RuntimeError, AssertionError) as error:  # A build without CUDA asserts.
        raise LoadError(f"{setting} is {name!r}, which torch cannot use here: {error}") from None


def _quantization_config(config: ModelConfig, dtype: torch.dtype) -> BitsAndBytesConfig | None:
    name = config.settings.quantization
    if name is None or (name in QUANTIZATIONS and config.checkpoint.task == "generate"):
        return None
    if "quantization_config" in config.checkpoint.hf_config:
        log.info("the checkpoint is already quantized, and names its own method")
        return None
    if name in BNB_4BIT:
        return BitsAndBytesConfig(
            load_in_4bit=True,
            bnb_4bit_quant_type="nf4",
            bnb_4bit_use_double_quant=True,
            bnb_4bit_compute_dtype=dtype,
        )
    if name == BNB_8BIT:
        return BitsAndBytesConfig(load_in_8bit=True)
    raise LoadError(
        f"the embedded engine cannot apply quantization {name!r} to this model; use bnb_4bit, "
        "bnb_8bit, int8 or int4 (text generation on a CPU), or a checkpoint that is already "
        "quantized"
    )
