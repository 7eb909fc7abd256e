"""Every private name of transformers that the embedded engine uses.

transformers may rename these in any release. They are gathered here, and `test_private.py` calls
each one, so that an upgrade shows in one place what it has broken.
"""

from collections.abc import Iterable
from typing import Any, NamedTuple

from torch import Tensor
from transformers import PreTrainedConfig
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, WeightRenaming, rename_source_key
from transformers.generation.utils import ALL_CACHE_NAMES

CACHE_NAMES: list[str] = ALL_CACHE_NAMES
"""The keyword arguments and output fields under which the model families keep their cache."""


def has_model_for(auto_class: Any, config: PreTrainedConfig) -> bool:
    """Whether an auto class, such as `AutoModelForCausalLM`, knows this kind of config."""
    return type(config) in auto_class._model_mapping


def model_class(auto_class: Any, config: PreTrainedConfig) -> Any:
    """The class that an auto class builds for this kind of config."""
    return auto_class._model_mapping[type(config)]


def get_attention(config: PreTrainedConfig) -> str | None:
    """The name of the attention function that the layers with this config call."""
    return config._attn_implementation


def set_attention(config: PreTrainedConfig, name: str | None) -> None:
    """Change the attention of this config alone. The public setter changes its sub-configs too."""
    config._attn_implementation_internal = name


def takes_dynamic_cache(model: Any) -> bool:
    """Whether the caller makes the model's cache. Other models make their own."""
    return model._supports_default_dynamic_cache()


def prompt_position_ids(model: Any, ids: Tensor, kwargs: dict[str, Any]) -> Tensor:
    """A prompt's positions as `generate` computes them, with M-RoPE's extra axes if it has any."""
    return model._prepare_position_ids_for_generation(ids, kwargs)


def advance_kwargs(model: Any, kwargs: dict[str, Any], num_new_tokens: int) -> dict[str, Any]:
    """`kwargs`, with the attention mask and the positions extended for the next tokens."""
    return model._update_model_kwargs_for_generation({}, kwargs, num_new_tokens=num_new_tokens)


class Conversion(NamedTuple):
    target: str
    """The parameter that `from_pretrained` would load a checkpoint's tensor into."""
    operations: tuple[str, ...] = ()
    """The names of what it would do on the way, such as "Transpose"."""
    part: int = 0
    """The tensor's place, among the kinds of tensor that are joined."""


def conversions(model: Any, stored_names: Iterable[str]) -> dict[str, Conversion]:
    rules, state = get_model_conversion_mapping(model), model.state_dict()
    renamings = [each for each in rules if isinstance(each, WeightRenaming)]
    converters = [each for each in rules if isinstance(each, WeightConverter)]
    by_pattern = {pattern: each for each in converters for pattern in each.source_patterns}

    def convert(name: str) -> Conversion:
        prefix = model.base_model_prefix
        renamed, pattern = rename_source_key(name, renamings, converters, prefix, state)
        if name in state and renamed not in state:
            return Conversion(name)
        if pattern is None:
            return Conversion(renamed)
        operations = tuple(type(each).__name__ for each in by_pattern[pattern].operations)
        return Conversion(renamed, operations, by_pattern[pattern].source_patterns.index(pattern))

    return {name: convert(name) for name in stored_names}
