"""Every private name of transformers that the embedded engine uses.

transformers may rename these in any release. They are gathered here, and `test_private.py` calls
each one, so that an upgrade shows in one place what it has broken.
"""

from typing import Any

from torch import Tensor
from transformers import PreTrainedConfig
from transformers.generation.utils import ALL_CACHE_NAMES

CACHE_NAMES: list[str] = ALL_CACHE_NAMES
"""The keyword arguments and output fields under which the model families keep their cache."""


def has_model_for(auto_class: Any, config: PreTrainedConfig) -> bool:
    """Whether an auto class, such as `AutoModelForCausalLM`, knows this kind of config."""
    return type(config) in auto_class._model_mapping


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
