"""The media of a model on the compiled step. Only the first of them brings torch in."""

import logging
import threading
from collections.abc import Sequence
from pathlib import Path

from ...common.config.schema import ModelConfig
from ...common.engine import Feature, Media
from ...common.errors import EngineError, LoadError
from .batch.media import Encoding, MediaEncoder, MediaInputs, MediaItem
from .native.models import WRAPPERS

log = logging.getLogger(__name__)

TAKE_VIDEO = ("gemma4", "qwen")
PROCESSOR_FILES = ("preprocessor_config.json", "processor_config.json")


def media_features(config: ModelConfig) -> frozenset[Feature]:
    """What the processor will take, as far as that is known without loading it."""
    checkpoint, model_type = config.checkpoint, config.checkpoint.hf_config["model_type"]
    if projector := checkpoint.projector:
        return frozenset(Feature[modality.upper()] for modality in projector.placeholders)
    if model_type not in WRAPPERS:
        return frozenset()
    if not any(Path(checkpoint.path, name).exists() for name in PROCESSOR_FILES):
        log.warning("serving text alone, because the checkpoint has no processor")
        return frozenset()
    offered = {
        Feature.IMAGE: checkpoint.hf_config.get("vision_config", {}) is not None,
        Feature.VIDEO: model_type.startswith(TAKE_VIDEO),
        Feature.AUDIO: checkpoint.hf_config.get("audio_config"),
    }
    return frozenset(feature for feature, is_offered in offered.items() if is_offered)


class LazyTowers:
    """A `MediaEncoder` that is loaded at its first use."""

    def __init__(self, config: ModelConfig) -> None:
        self.features = media_features(config)
        self._config = config
        self._lock = threading.Lock()
        self._loaded: MediaEncoder | None = None

    def process(
        self, text: str, media: Sequence[Media], *, is_paged: bool, adapter: str | None = None
    ) -> tuple[list[int], MediaInputs]:
        return self._load().process(text, media, is_paged=is_paged, adapter=adapter)

    def encode(self, item: MediaItem, adapter: str | None) -> Encoding:
        return self._load().encode(item, adapter)

    def _load(self) -> MediaEncoder:
        with self._lock:
            if self._loaded is None:
                from .hf.media.load import load_towers

                try:
                    self._loaded = load_towers(self._config)
                except LoadError as error:
                    raise EngineError(f"the model cannot take media: {error}") from error
            return self._loaded
