"""Loads a model for the CPU kernels, at the width that was asked for or stored."""

import ctypes
import logging
import random
import re
from collections.abc import Iterator
from functools import cache, partial
from pathlib import Path
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedModel

from .....common.cache import cache_key
from .....common.config.schema import ModelConfig
from .....common.config.weight_files import weight_files
from .....common.errors import LoadError
from ...loop.arguments import Arguments
from ...loop.cores import count_threads
from ...native.library import Kernels
from ...native.load import choose_variant, new_store, own_code
from ...native.trial import CALIBRATION_TOKENS
from ...weights.store import QUANTIZATIONS, Store
from ...weights.tensor import Array, Unavailable
from ..model import Complete, load_model, pick_device
from .checkpoint import MappedCheckpoint
from .product import Product
from .weight import StoredWeight

log = logging.getLogger(__name__)

GATES = re.compile(r"(router|\.gate\.|_gate\.|in_proj_(a|b|ba)\.)")
"""Small layers whose errors count most. A router's send a token to another expert."""
MAX_UNQUANTIZED_SHARE = 0.1


def choose_kernels(config: ModelConfig, arguments: Arguments) -> Kernels | None:
    """None if torch must multiply the weights itself."""
    settings, device = config.settings, pick_device(config)
    try:
        if device.type != "cpu" or settings.dtype not in (None, "float32"):
            raise Unavailable(f"the model runs on {device.type} in {settings.dtype or 'its dtype'}")
        if "quantization_config" in config.checkpoint.hf_config:
            raise Unavailable("the checkpoint is already quantized")
        if settings.quantization not in (None, *QUANTIZATIONS):
            return None
        return Kernels(choose_variant(arguments), count_threads(settings.threads), _openmp_fork())
    except Unavailable as reason:
        if settings.quantization in QUANTIZATIONS:
            raise LoadError(
                f"quantization {settings.quantization} needs the CPU kernels, a checkpoint of "
                f"floats and, for this model, float32, but {reason}; remove it, or use bnb_8bit "
                "or bnb_4bit instead"
            ) from None
        return None


def load_stored(auto_class: Any, config: ModelConfig, kernels: Kernels) -> PreTrainedModel:
    """The model computes in float32. Its `rounds_inputs` says whether its products round."""
    settings, folder = config.settings, Path(config.checkpoint.path)
    format = QUANTIZATIONS.get(settings.quantization or "")
    mapped = MappedCheckpoint(auto_class, keeps_float32=format is None)
    model: Any = load_model(Complete(mapped), config, dtype=torch.float32)
    products = [*_place_weights(model, mapped, kernels), *_place_experts(model, mapped, kernels)]
    files = [*weight_files(folder), *own_code(kernels), *Path(__file__).parent.glob("*.py")]
    store = new_store(kernels, settings, cache_key("torch", files, config.checkpoint.hf_config))
    store.calibrate = cache(partial(_measure_energy, model, products, kernels, config))
    for product in products:
        product.load(store)
    model.rounds_inputs = bool(format) or store.rounds_inputs
    if format:
        _warn_of_floats(model, store, settings.quantization)
    return model


def _place_weights(model: Any, mapped: MappedCheckpoint, kernels: Kernels) -> list[Product]:
    """Replace each placeholder. One that is tied has its source under another name."""
    weights = {name: StoredWeight.of(source) for name, source in mapped.weights.items()}
    by_placeholder = {id(model.get_parameter(name)): each for name, each in weights.items()}
    head = model.get_output_embeddings()
    for name, parameter in list(model.named_parameters(remove_duplicate=False)):
        if (weight := weights.get(name, by_placeholder.get(id(parameter)))) is None:
            continue
        path, _, field = name.rpartition(".")
        setattr(module := model.get_submodule(path), field, weight)
        if isinstance(module, nn.Linear) and not weight.product:
            min_bits = 8 if module is head else 16 if GATES.search(name) else 4
            weight.product = Product(kernels, [[weight.source]], min_bits=min_bits)
    return [each.product for each in weights.values() if each.product]


def _place_experts(model: Any, mapped: MappedCheckpoint, kernels: Kernels) -> Iterator[Product]:
    for name, stacks in mapped.stacks.items():
        path, _, field = name.rpartition(".")
        delattr(module := model.get_submodule(path), field)
        product = Product(kernels, stacks, shares_input=field != "down_proj")
        setattr(module, field, product)
        yield product


def _measure_energy(
    model: Any, products: list[Product], kernels: Kernels, config: ModelConfig
) -> dict[str, Array]:
    """What `Store.calibrate` gives, from random tokens, as for the compiled step."""
    energies: dict[str, Array] = {}
    for product in products:
        if not product.weight_bytes:
            product.load(Store(kernels))
        product.energies = energies if product.shares_input else None
    length = min(CALIBRATION_TOKENS, config.checkpoint.window or CALIBRATION_TOKENS)
    vocabulary = range(len(model.get_input_embeddings().weight))
    ids = torch.tensor([random.Random(0).choices(vocabulary, k=length)])
    decoder_input = {"decoder_input_ids": ids} if model.config.is_encoder_decoder else {}
    model(ids, use_cache=False, **decoder_input)
    for product in products:
        product.energies = None
    return energies


def _warn_of_floats(model: Any, store: Store, quantization: str | None) -> None:
    own = {
        name: each.numel()
        for name, each in model.named_parameters()
        if not isinstance(each, StoredWeight) or each.dense is not None
    }
    if (count := sum(own.values())) > MAX_UNQUANTIZED_SHARE * (count + store.num_stored.total()):
        log.warning(
            "quantization %s leaves %s of the model's weights in float32, such as %s",
            *(quantization, f"{count:,}", max(own, key=own.__getitem__)),
        )


def _openmp_fork() -> int | None:
    """The way into torch's OpenMP threads. A second pool would compete with them for the cores."""
    function = getattr(ctypes.CDLL(torch._C.__file__), "GOMP_parallel", None)
    return function and ctypes.cast(function, ctypes.c_void_p).value
