"""Rewrites PEFT LoRA adapters into the one plain form that every engine loads.

vLLM, SGLang and TensorRT-LLM apply one adapter to a request and take no scale. A scale folds into
B, and a sum of adapters is exactly one adapter with their ranks side by side, so both work anyway.
"""

import json
import math
import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file
from torch.nn.functional import pad

from ..common.config.checkpoint import read_json
from ..common.config.schema import ALL_ADAPTERS, Adapter, ModelConfig
from ..common.errors import LoadError

Factors = dict[str, tuple[torch.Tensor, torch.Tensor]]
"""A [rank, in] and B [out, rank], by module name."""

WEIGHTS_FILE = "adapter_model.safetensors"
FACTOR_KEY = re.compile(r"base_model\.model\.(.+)\.lora_([AB])\.weight")


@dataclass(frozen=True, slots=True)
class StagedAdapter:
    """A PEFT folder whose scaling is 1: a module's output gains `x @ A.T @ B.T`."""

    path: str
    rank: int
    target_modules: tuple[str, ...]

    def read(self) -> Factors:
        return read_factors(Adapter(Path(self.path).name, self.path))


def stage_adapters(config: ModelConfig) -> dict[str, StagedAdapter]:
    """Each adapter under its name and, if there are several, their sum under `ALL_ADAPTERS`."""
    factors = {adapter.name: read_factors(adapter) for adapter in config.adapters}
    if len(factors) > 1:
        factors[ALL_ADAPTERS] = _concatenate(list(factors.values()))
    return {
        name: _write(Path(config.scratch_dir, f"adapter-{index}"), modules, config.checkpoint.path)
        for index, (name, modules) in enumerate(factors.items())
    }


def read_factors(adapter: Adapter) -> Factors:
    """The adapter's matrices, with its own scaling and the user's folded into B."""
    folder = Path(adapter.path)
    peft = read_json(folder / "adapter_config.json") or {}
    if peft.get("peft_type") != "LORA":
        raise LoadError(f"{folder} is not a LoRA adapter in PEFT format (see adapter_config.json)")
    if (folder / WEIGHTS_FILE).exists():
        tensors = load_file(folder / WEIGHTS_FILE)
    else:
        tensors = torch.load(folder / "adapter_model.bin", map_location="cpu", weights_only=True)
    halves: dict[str, dict[str, torch.Tensor]] = defaultdict(dict)
    for key, tensor in tensors.items():
        if not (match := FACTOR_KEY.fullmatch(key)):
            raise LoadError(
                f"adapter {adapter.name!r} holds {key!r}, which is not plain LoRA on a linear "
                "layer; merge it into the model with PEFT's merge_and_unload"
            )
        halves[match[1]][match[2]] = tensor.float()
    return {
        module: (half["A"], half["B"] * adapter.scale * _scaling(peft, module, len(half["A"])))
        for module, half in halves.items()
    }


def _scaling(peft: dict[str, Any], module: str, rank: int) -> float:
    overrides = (peft.get("alpha_pattern") or {}).items()
    alphas = (alpha for pattern, alpha in overrides if re.fullmatch(rf"(.*\.)?({pattern})", module))
    return next(alphas, peft["lora_alpha"]) / (math.sqrt(rank) if peft.get("use_rslora") else rank)


def _concatenate(adapters: Sequence[Factors]) -> Factors:
    summed: Factors = {}
    for module in {module for factors in adapters for module in factors}:
        a, b = zip(*(factors[module] for factors in adapters if module in factors), strict=True)
        summed[module] = torch.cat(a), torch.cat(b, dim=1)
    return summed


def _write(folder: Path, factors: Factors, base_model: str) -> StagedAdapter:
    # Engines want one rank for all modules; rows of zeros change nothing.
    rank = max(len(a) for a, _ in factors.values())
    tensors = {}
    for module, (a, b) in factors.items():
        tensors[f"base_model.model.{module}.lora_A.weight"] = pad(a, (0, 0, 0, rank - len(a)))
        tensors[f"base_model.model.{module}.lora_B.weight"] = pad(b, (0, rank - len(a)))
    targets = tuple(sorted({module.rpartition(".")[2] for module in factors}))
    peft = {
        "peft_type": "LORA",
        "base_model_name_or_path": base_model,
        "r": rank,
        "lora_alpha": rank,
        "target_modules": targets,
    }
    folder.mkdir(parents=True)
    save_file(tensors, folder / WEIGHTS_FILE)
    (folder / "adapter_config.json").write_text(json.dumps(peft))
    return StagedAdapter(str(folder), rank, targets)
