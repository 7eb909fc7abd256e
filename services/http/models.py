"""The names that a request's `model` may hold."""

from ...common.config.schema import ModelConfig
from ...common.errors import WrongModel
from ...common.pipeline.request import BASE_MODEL


def served_names(config: ModelConfig) -> list[str]:
    """The model as it was configured. With LoRA, also each adapter alone, and the base model."""
    adapters = [adapter.name for adapter in config.adapters]
    return [config.name, *adapters, *([BASE_MODEL] if adapters else [])]


def choose_adapter(name: str, config: ModelConfig) -> str | None:
    """The `Request.adapter` that a served name stands for. Any other name is refused."""
    if name in ("", config.name, config.identity):
        return None
    if name not in (names := served_names(config)):
        raise WrongModel(f"no model is named {name[:200]!r}; choose from {names}")
    return name
