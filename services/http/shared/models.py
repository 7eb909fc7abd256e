"""The names that a request's `model` may hold."""

from fnmatch import fnmatchcase

from ....common.config.schema import ModelConfig
from ....common.errors import WrongModel
from ....common.pipeline.request import BASE_MODEL


def served_names(config: ModelConfig) -> list[str]:
    """The model as it was configured. With LoRA, also each adapter alone, and the base model."""
    aliases = [alias for alias in _aliases(config) if "*" not in alias]
    return [config.name, *aliases, *_adapter_names(config)]


def choose_adapter(name: str, config: ModelConfig) -> str | None:
    """The `Request.adapter` that a served name stands for. Any other name is refused."""
    if name in ("", config.name, config.identity):
        return None
    if name in _adapter_names(config):
        return name
    if any(name == alias or fnmatchcase(name, alias) for alias in _aliases(config)):
        return None
    raise WrongModel(
        f"no model is named {name[:200]!r}; choose from {served_names(config)}, or start the "
        "server with --alias NAME to answer to this name, or with --alias '*' to answer to any"
    )


def _aliases(config: ModelConfig) -> list[str]:
    return (config.options.model_aliases or "").split()


def _adapter_names(config: ModelConfig) -> list[str]:
    return [*(adapter.name for adapter in config.adapters), BASE_MODEL] if config.adapters else []
