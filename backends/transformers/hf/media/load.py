"""Loads a model's processor, and its towers where the language model runs elsewhere."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import transformers
from transformers import (
    AutoConfig,
    AutoProcessor,
    PreTrainedConfig,
    PreTrainedModel,
    ProcessorMixin,
)

from .....common.config.schema import ModelConfig
from .....common.errors import LoadError
from .....common.text.tokenizer import Tokenizer
from .. import private
from ..model import Complete, load_model
from . import mmproj
from .processor import MediaProcessor

log = logging.getLogger(__name__)


def load_towers(config: ModelConfig) -> MediaProcessor:
    """No weight of the language model is read."""
    if projector := config.checkpoint.projector:
        processor, hf_config = mmproj.describe(projector, Tokenizer.for_model(config))
        loader = _TowersOnly(hf_config, mmproj.read_weights(projector))
    else:
        processor = load_processor(config)
        loader = _TowersOnly(AutoConfig.from_pretrained(config.checkpoint.path))
    with unread_weights_unlisted():
        return MediaProcessor(config, load_model(Complete(loader), config), processor)


def load_processor(config: ModelConfig) -> ProcessorMixin | None:
    try:
        processor = AutoProcessor.from_pretrained(
            config.checkpoint.path, trust_remote_code=config.settings.trust_remote_code
        )
    except OSError as error:
        log.warning("serving text alone, because the checkpoint has no processor: %s", error)
        return None
    except (ValueError, ImportError) as error:
        raise LoadError(f"the processor of {config.name} cannot be loaded: {error}") from error
    Tokenizer.for_model(config).align(processor)
    return processor if isinstance(processor, ProcessorMixin) else None


@contextmanager
def unread_weights_unlisted() -> Iterator[None]:
    """transformers would warn of each weight of the language model that a load leaves out."""
    verbosity = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity_error()
    try:
        yield
    finally:
        transformers.logging.set_verbosity(verbosity)


@dataclass(frozen=True, slots=True)
class _TowersOnly:
    """Loads as an auto class does, but leaves the model without its decoder and its head."""

    hf_config: PreTrainedConfig
    weights: dict[str, Any] | None = None
    """If they are not in the checkpoint's folder."""

    def from_pretrained(self, path: str, **arguments: Any) -> Any:
        whole = private.model_class(transformers.AutoModelForImageTextToText, self.hf_config)

        def __init__(model: PreTrainedModel, config: Any, *, towers_only: bool = False) -> None:
            config.tie_word_embeddings = config.get_text_config().tie_word_embeddings = False
            whole.__init__(model, config)
            if towers_only:
                model.set_decoder(None)
                model.set_output_embeddings(None)

        # transformers renames old checkpoints' weights only for classes that it takes for its own.
        twin: Any = type(
            whole.__name__, (whole,), {"__init__": __init__, "__module__": whole.__module__}
        )
        return twin.from_pretrained(
            None if self.weights else path,
            config=self.hf_config,
            state_dict=self.weights,
            towers_only=True,
            **arguments,
        )
