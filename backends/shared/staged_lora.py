"""Writes LoRA adapters in one plain form that vLLM, SGLang and TensorRT-LLM can all load."""

import json
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file

from ...common.config.schema import ModelConfig
from ...common.config.weight_files import ADAPTER_CONFIG, ADAPTER_WEIGHTS
from .lora import Factors, read_loras


@dataclass(frozen=True, slots=True)
class StagedLora:
    """A PEFT folder whose scaling is 1: a module's output gains `x @ A.T @ B.T`."""

    path: str
    rank: int
    target_modules: tuple[str, ...]


def stage_loras(
    config: ModelConfig, adjust: Callable[[Factors], Factors] = dict
) -> dict[str, StagedLora]:
    """Write each of `read_loras`, and return them by name."""
    return {name: _write(adjust(factors), config) for name, factors in read_loras(config).items()}


def _write(factors: Factors, config: ModelConfig) -> StagedLora:
    # Engines want one rank for all modules; rows of zeros change nothing.
    rank = max(len(a) for a, _ in factors.values())
    tensors = {}
    for module, (a, b) in factors.items():
        zeros = (0, rank - len(a))
        tensors[f"base_model.model.{module}.lora_A.weight"] = np.pad(a, (zeros, (0, 0)))
        tensors[f"base_model.model.{module}.lora_B.weight"] = np.pad(b, ((0, 0), zeros))
    targets = tuple(sorted({module.rpartition(".")[2] for module in factors}))
    peft = {
        "peft_type": "LORA",
        "base_model_name_or_path": config.checkpoint.path,
        "r": rank,
        "lora_alpha": rank,
        "target_modules": targets,
    }
    folder = Path(tempfile.mkdtemp(prefix="adapter-", dir=config.scratch_dir or None))
    save_file(tensors, folder / ADAPTER_WEIGHTS[0])
    (folder / ADAPTER_CONFIG).write_text(json.dumps(peft))
    return StagedLora(str(folder), rank, targets)
