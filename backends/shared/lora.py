"""Reads PEFT's LoRA adapters as plain pairs of matrices, without torch.

An engine applies only one adapter to a request, and takes no scale. Enginebay offers both anyway:
it multiplies the scale into the B matrix, and it sums several adapters by concatenating their
matrices along the rank.
"""

import contextlib
import math
import re
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from pickle import UnpicklingError
from typing import Any
from zipfile import is_zipfile

import numpy as np
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open

from ...common.config.json_files import read_json
from ...common.config.schema import ALL_ADAPTERS, LoraAdapter, ModelConfig
from ...common.config.weight_files import ADAPTER_CONFIG, ADAPTER_WEIGHTS, weight_files
from ...common.errors import LoadError

Array = NDArray[np.float32]
Factors = dict[str, tuple[Array, Array]]
"""The LoRA matrices A [rank, in] and B [out, rank] of each module, by the module's name."""
Tensors = dict[str, Callable[[], Array]]
"""A function that reads each tensor, by its name."""

FACTOR_KEY = re.compile(r"base_model\.model\.(.+)\.lora_([AB])\.weight")
WRAPPERS = re.compile(r"^((model|language_model|text_model)\.)+")
VOCABULARY_TABLE = re.compile(r"(embed\w*|lm_head|wte)(\.base_layer)?\.weight$")
NEED_PEFT = ("use_dora", "modules_to_save", "trainable_token_indices", "lora_bias")
"""With these settings an adapter is more than pairs of matrices."""
REFUSED = (
    *("use_qalora", "use_bdlora", "alora_invocation_tokens", "layer_replication"),
    *("target_parameters", "arrow_config", "kasa_config"),
)
"""These change the model's shape, or when and where the adapter applies."""
STARTS_THAT_ALTER_THE_BASE = ("pissa", "olora", "corda", "astra", "loftq", "lora_ga")


class NeedsPeft(LoadError):
    """Only PEFT's own layers apply this adapter, which the embedded engine can run on torch."""

    def __init__(self, adapter: LoraAdapter, reason: str) -> None:
        super().__init__(*_not_plain(adapter, reason).args)
        self.reason = f"adapter {adapter.name!r} {reason}"


def read_loras(config: ModelConfig) -> dict[str, Factors]:
    """Each adapter by name, its modules named as in the checkpoint's files.

    If there are several, their sum is there too, under the name `ALL_ADAPTERS`.
    """
    if not config.adapters:
        return {}
    base = Path(config.checkpoint.path)
    stored = (name.removesuffix(".weight") for name in _base_tensors(base))
    names = {unwrapped(name): name for name in stored}
    loras = {
        adapter.name: {
            names.get(unwrapped(module), module): pair
            for module, pair in read_factors(adapter, base).items()
        }
        for adapter in config.adapters
    }
    return loras | {ALL_ADAPTERS: _concatenate([*loras.values()])} if len(loras) > 1 else loras


def unwrapped(module: str) -> str:
    """A module's name within the language model, such as `layers.0.mlp.up_proj`.

    What comes before that depends on the class that the adapter was trained through.
    """
    return WRAPPERS.sub("", module)


def read_factors(adapter: LoraAdapter, base: Path) -> Factors:
    """The adapter's matrices, with its own scaling and the user's folded into B."""
    peft = read_peft_config(adapter)
    halves: dict[str, dict[str, Array]] = defaultdict(dict)
    for key, tensor in _read_adapter(adapter).items():
        if (match := FACTOR_KEY.fullmatch(key)) and tensor.ndim == 2:
            halves[match[1]][match[2]] = tensor
        elif ".lora_" in key:
            raise NeedsPeft(adapter, f"holds {key!r}")
        elif not (VOCABULARY_TABLE.search(key) and _is_copy(tensor, base)):
            raise _not_plain(adapter, f"replaces the model's own weights with {key!r}")
    factors: Factors = {}
    for module, half in halves.items():
        if len(half) < 2 or len(half["A"]) != half["B"].shape[1]:
            raise LoadError(f"adapter {adapter.name!r} is incomplete at {module}; save it again")
        a, b = half["A"], half["B"] * (adapter.scale * _scaling(peft, module, len(half["A"])))
        if not (np.isfinite(a).all() and np.isfinite(b).all()):
            raise LoadError(f"adapter {adapter.name!r} or its scale is not finite; correct it")
        factors[module] = a, b
    if not factors:
        raise LoadError(f"adapter {adapter.name!r} holds no weights; save it again")
    return factors


def check_adapters(config: ModelConfig) -> None:
    """The checks that need no weights."""
    has_peft = config.engine == "transformers" and config.checkpoint.task == "generate"
    for adapter in config.adapters:
        with contextlib.suppress(*[NeedsPeft] if has_peft else []):
            read_peft_config(adapter)


def read_peft_config(adapter: LoraAdapter) -> dict[str, Any]:
    peft = read_json(Path(adapter.path, ADAPTER_CONFIG))
    if not isinstance(peft, dict) or peft.get("peft_type") != "LORA":
        raise LoadError(
            f"{adapter.path} is not a LoRA adapter in PEFT format (see {ADAPTER_CONFIG})"
        )
    if variant := next(filter(peft.get, REFUSED), None):
        raise _not_plain(adapter, f"sets {variant}")
    if (start := str(peft.get("init_lora_weights")).lower()).startswith(STARTS_THAT_ALTER_THE_BASE):
        raise _not_plain(adapter, f"was initialised with {start}")
    if peft.get("bias") not in (None, "none"):
        raise _not_plain(adapter, "has trained the model's own biases")
    if variant := next(filter(peft.get, NEED_PEFT), None):
        raise NeedsPeft(adapter, f"sets {variant}")
    return peft


def _read_adapter(adapter: LoraAdapter) -> dict[str, Array]:
    paths = [Path(adapter.path, name) for name in ADAPTER_WEIGHTS]
    tensors = _open(next(filter(Path.exists, paths), paths[0]))
    return {name: read() for name, read in tensors.items()}


def _base_tensors(base: Path) -> Tensors:
    paths = weight_files(base) if base.is_dir() else []  # A GGUF file has names of its own.
    return {name: read for path in paths for name, read in _open(path).items()}


def _open(path: Path) -> Tensors:
    try:
        if path.suffix == ".safetensors":
            file = safe_open(path, "numpy")
            return {name: partial(_read_float32, file, name) for name in file.offset_keys()}
        import torch

        state = torch.load(path, map_location="cpu", weights_only=True, mmap=is_zipfile(path))
        return {name: lambda each=each: each.float().numpy() for name, each in state.items()}
    except (OSError, EOFError, RuntimeError, SafetensorError, UnpicklingError) as error:
        raise LoadError(f"the weights in {path} cannot be read: {error}") from None


def _read_float32(file: Any, name: str) -> Array:
    import ml_dtypes  # noqa: F401  # It teaches numpy bfloat16, and is slow to import.

    return file.get_tensor(name).astype(np.float32, copy=False)


def _is_copy(table: Array, base: Path) -> bool:
    """With `lm_head` as a target, PEFT saves the model's own tables too, in the trainer's dtype."""
    tables = (read() for name, read in _base_tensors(base).items() if VOCABULARY_TABLE.search(name))
    return any(own.shape == table.shape and _is_close(own, table) for own in tables)


def _is_close(first: Array, second: Array) -> bool:
    """Within the rounding of bfloat16. In parts, as a table can take gigabytes."""
    parts = zip(np.array_split(first, 64), np.array_split(second, 64), strict=True)
    return all(np.allclose(*pair, rtol=2**-7, atol=1e-6) for pair in parts)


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
        summed[module] = np.concatenate(a), np.concatenate(b, axis=1)
    return summed
