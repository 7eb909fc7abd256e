"""Rewrites PEFT LoRA adapters into one plain form that every engine can load.

vLLM, SGLang and TensorRT-LLM apply only one LoRA adapter to a request, and take no scale. Enginebay
offers both anyway: it multiplies the scale into the B matrix, and it sums several adapters by
concatenating their matrices along the rank.
"""

import json
import math
import re
import tempfile
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from pickle import UnpicklingError
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch.nn.functional import pad

from ...common.config.checkpoint import read_json
from ...common.config.schema import ALL_ADAPTERS, LoraAdapter, ModelConfig
from ...common.errors import LoadError

Factors = dict[str, tuple[torch.Tensor, torch.Tensor]]
"""The LoRA matrices A [rank, in] and B [out, rank] of each module, by the module's name."""

WEIGHTS_FILE = "adapter_model.safetensors"
PICKLE_FILE = "adapter_model.bin"
FACTOR_KEY = re.compile(r"base_model\.model\.(.+)\.lora_([AB])\.weight")
# With these the weights can look plain, while PEFT computes something else from them.
VARIANTS = (
    *("use_dora", "use_qalora", "use_bdlora", "alora_invocation_tokens", "layer_replication"),
    *("target_parameters", "arrow_config", "kasa_config"),
)
STARTS_THAT_ALTER_THE_BASE = ("pissa", "olora", "corda", "astra", "loftq", "lora_ga")


@dataclass(frozen=True, slots=True)
class StagedLora:
    """A PEFT folder whose scaling is 1: a module's output gains `x @ A.T @ B.T`."""

    path: str
    rank: int
    target_modules: tuple[str, ...]

    def read(self) -> Factors:
        return read_factors(LoraAdapter(Path(self.path).name, self.path))


def stage_loras(
    config: ModelConfig, adjust: Callable[[Factors], Factors] = dict
) -> dict[str, StagedLora]:
    """Write each LoRA adapter in the plain form, and return them by name.

    If there are several, their sum is written too, under the name `ALL_ADAPTERS`.
    """
    factors = {adapter.name: read_factors(adapter) for adapter in config.adapters}
    if len(factors) > 1:
        factors[ALL_ADAPTERS] = _concatenate(list(factors.values()))
    return {name: _write(adjust(modules), config) for name, modules in factors.items()}


def read_factors(adapter: LoraAdapter) -> Factors:
    """The adapter's matrices, with its own scaling and the user's folded into B."""
    peft = read_peft_config(adapter)
    halves: dict[str, dict[str, torch.Tensor]] = defaultdict(dict)
    for key, tensor in _read_tensors(adapter).items():
        if not (match := FACTOR_KEY.fullmatch(key)) or tensor.ndim != 2:
            raise _not_plain(adapter, f"holds {key!r}")
        halves[match[1]][match[2]] = tensor.float()
    factors: Factors = {}
    for module, half in halves.items():
        if len(half) < 2 or len(half["A"]) != half["B"].shape[1]:
            raise LoadError(f"adapter {adapter.name!r} is incomplete at {module}; save it again")
        a, b = half["A"], half["B"] * adapter.scale * _scaling(peft, module, len(half["A"]))
        if not (a.isfinite().all() and b.isfinite().all()):
            raise LoadError(f"adapter {adapter.name!r} or its scale is not finite; correct it")
        factors[module] = a, b
    if not factors:
        raise LoadError(f"adapter {adapter.name!r} holds no weights; save it again")
    return factors


def read_peft_config(adapter: LoraAdapter) -> dict[str, Any]:
    peft = read_json(Path(adapter.path, "adapter_config.json"))
    if not isinstance(peft, dict) or peft.get("peft_type") != "LORA":
        raise LoadError(
            f"{adapter.path} is not a LoRA adapter in PEFT format (see adapter_config.json)"
        )
    if variant := next(filter(peft.get, VARIANTS), None):
        raise _not_plain(adapter, f"sets {variant}")
    if (start := str(peft.get("init_lora_weights")).lower()).startswith(STARTS_THAT_ALTER_THE_BASE):
        raise _not_plain(adapter, f"was initialised with {start}")
    return peft


def _read_tensors(adapter: LoraAdapter) -> dict[str, torch.Tensor]:
    folder = Path(adapter.path)
    try:
        if (folder / PICKLE_FILE).exists() and not (folder / WEIGHTS_FILE).exists():
            return torch.load(folder / PICKLE_FILE, map_location="cpu", weights_only=True)
        return load_file(folder / WEIGHTS_FILE)
    except (OSError, EOFError, RuntimeError, SafetensorError, UnpicklingError) as error:
        raise LoadError(
            f"the weights of adapter {adapter.name!r} cannot be read: {error}"
        ) from None


def _not_plain(adapter: LoraAdapter, reason: str) -> LoadError:
    return LoadError(
        f"adapter {adapter.name!r} {reason}, which is not plain LoRA on a linear layer; "
        "merge it into the model with PEFT's merge_and_unload"
    )


def _scaling(peft: dict[str, Any], module: str, rank: int) -> float:
    overrides = (peft.get("alpha_pattern") or {}).items()
    alphas = (alpha for pattern, alpha in overrides if re.fullmatch(rf"(.*\.)?({pattern})", module))
    alpha = next(alphas, peft.get("lora_alpha", 8))
    return alpha / (math.sqrt(rank) if peft.get("use_rslora") else rank)


def _concatenate(adapters: Sequence[Factors]) -> Factors:
    summed: Factors = {}
    for module in {module for factors in adapters for module in factors}:
        a, b = zip(*(factors[module] for factors in adapters if module in factors), strict=True)
        if len({(x.shape[1], len(y)) for x, y in zip(a, b, strict=True)}) > 1:
            raise LoadError(f"the adapters disagree on the shape of {module}; use one base model")
        summed[module] = torch.cat(a), torch.cat(b, dim=1)
    return summed


def _write(factors: Factors, config: ModelConfig) -> StagedLora:
    # Engines want one rank for all modules; rows of zeros change nothing.
    rank = max(len(a) for a, _ in factors.values())
    tensors = {}
    for module, (a, b) in factors.items():
        tensors[f"base_model.model.{module}.lora_A.weight"] = pad(a, (0, 0, 0, rank - len(a)))
        tensors[f"base_model.model.{module}.lora_B.weight"] = pad(b, (0, rank - len(a)))
    targets = tuple(sorted({module.rpartition(".")[2] for module in factors}))
    peft = {
        "peft_type": "LORA",
        "base_model_name_or_path": config.checkpoint.path,
        "r": rank,
        "lora_alpha": rank,
        "target_modules": targets,
    }
    folder = Path(tempfile.mkdtemp(prefix="adapter-", dir=config.scratch_dir or None))
    save_file(tensors, folder / WEIGHTS_FILE)
    (folder / "adapter_config.json").write_text(json.dumps(peft))
    return StagedLora(str(folder), rank, targets)
