"""Images, video and audio, through the checkpoint's own processor."""

import logging
import threading
from typing import Any

import torch
from PIL import Image
from transformers import AutoProcessor, PreTrainedModel, ProcessorMixin
from transformers.video_utils import VideoMetadata

from ....common.config.schema import ModelConfig
from ....common.engine import Feature, GenerateRequest, Media, Modality
from ....common.errors import InvalidRequest, LoadError, Unsupported
from ..schedule.sequence import MediaInputs

log = logging.getLogger(__name__)

FEATURES: dict[Modality, Feature] = {
    "image": Feature.IMAGE,
    "video": Feature.VIDEO,
    "audio": Feature.AUDIO,
}
PROCESSOR_PARTS: dict[Modality, tuple[str, ...]] = {
    "image": ("image_processor",),
    "video": ("video_processor",),
    "audio": ("feature_extractor", "audio_processor"),
}
MERGING_MODELS = {"idefics3", "smolvlm", "llava", "qwen2_audio"}
"""Model types whose media only replace rows of the input embeddings, so they can be batched."""


def modalities(model: PreTrainedModel) -> list[Modality]:
    # A text-only model may inherit the list from its family; it has no encoder's config, though.
    declared = model.input_modalities if model.config.sub_configs else ()
    return [modality for modality in FEATURES if modality in declared]


class MediaProcessor:
    def __init__(self, config: ModelConfig, model: PreTrainedModel) -> None:
        self._kwargs = config.settings.mm_processor_kwargs or {}
        self._limits = config.settings.media_limits
        self._processor: Any = _load_processor(config) if modalities(model) else None
        # Processors reconfigure their tokenizer at each call, and one image can take much memory.
        self._lock = threading.Lock()
        self.features = frozenset(
            FEATURES[modality]
            for modality in modalities(model)
            if any(hasattr(self._processor, part) for part in PROCESSOR_PARTS[modality])
        )

    def process(self, request: GenerateRequest) -> tuple[list[int], MediaInputs]:
        """The prompt's ids with each placeholder expanded, and the model's inputs. It blocks."""
        text = request.text or ""
        items: dict[Modality, list[Media]] = {
            kind: [item for item in request.media if item.modality == kind] for kind in FEATURES
        }
        for modality, found in items.items():
            self._check(modality, len(found), text)
        try:
            with self._lock:
                tensors = dict(self._processor(text=[text], **self._arguments(items)))
        except (ValueError, TypeError, IndexError, RuntimeError) as error:
            raise InvalidRequest(f"the model's processor refused the media: {error}") from error
        token_ids = tensors["input_ids"][0].tolist()
        placeholders = filter(None, map(self._placeholder, FEATURES))
        marks = set(self._processor.tokenizer.convert_tokens_to_ids(list(placeholders)))
        positions = [position for position, token in enumerate(token_ids) if token in marks]
        start, end = (positions[0], positions[-1] + 1) if positions else (0, len(token_ids))
        return token_ids, MediaInputs(tensors, start, end)

    def _placeholder(self, modality: Modality) -> str | None:
        token = getattr(self._processor, f"{modality}_token", None)
        return None if token is None else str(token)

    def _check(self, modality: Modality, count: int, text: str) -> None:
        if count and FEATURES[modality] not in self.features:
            raise Unsupported(f"this model does not support {FEATURES[modality]}")
        if count > (limit := self._limits.get(modality, count)):
            raise InvalidRequest(
                f"{count} {modality} items is over the limit of {limit} in limit_mm_per_prompt"
            )
        placeholder = self._placeholder(modality)
        if placeholder and text.count(placeholder) != count:
            raise InvalidRequest(
                f"the prompt has {text.count(placeholder)} {placeholder} placeholders for {count} "
                f"{modality} items; give one for each"
            )

    def _arguments(self, items: dict[Modality, list[Media]]) -> dict[str, Any]:
        # The text already holds its special tokens, and the frames were already sampled.
        arguments: dict[str, Any] = {"add_special_tokens": False, "return_tensors": "pt"}
        if images := items["image"]:
            arguments["images"] = [[Image.fromarray(item.data.to_numpy()) for item in images]]
        if videos := items["video"]:
            arguments["videos"] = [[item.data.to_numpy().copy() for item in videos]]
            arguments["video_metadata"] = [[_video_metadata(item) for item in videos]]
            arguments["do_sample_frames"] = False
        if audios := items["audio"]:
            arguments["audio"] = [item.data.to_numpy().copy() for item in audios]
            arguments["sampling_rate"] = round(audios[0].rate)
        return self._kwargs | arguments


def to_model(model: PreTrainedModel, media: MediaInputs) -> dict[str, Any]:
    """The processor's output on the model's device, with pixels and samples in its dtype."""
    return {
        name: value.to(model.device, model.dtype if value.is_floating_point() else None)
        if isinstance(value, torch.Tensor)
        else value
        for name, value in media.tensors.items()
    }


class _Merged(Exception):
    """Carries the decoder's input out of a forward pass that need go no further."""


def embed_media(model: PreTrainedModel, media: MediaInputs) -> torch.Tensor:
    """The prompt's embeddings up to its last media token, merged by the model's own code."""

    def intercept(_: torch.nn.Module, __: Any, kwargs: dict[str, Any]) -> None:
        raise _Merged(kwargs["inputs_embeds"])

    with model.get_decoder().register_forward_pre_hook(intercept, with_kwargs=True):
        try:
            model(**to_model(model, media), use_cache=False)
        except _Merged as merged:
            return merged.args[0][0, : media.end]
    raise RuntimeError("the model did not call its decoder")


def _load_processor(config: ModelConfig) -> ProcessorMixin | None:
    try:
        processor = AutoProcessor.from_pretrained(
            config.checkpoint.path, trust_remote_code=config.settings.trust_remote_code
        )
    except OSError as error:
        log.warning("serving text alone, because the checkpoint has no processor: %s", error)
        return None
    except (ValueError, ImportError) as error:
        raise LoadError(f"the processor of {config.name} cannot be loaded: {error}") from error
    return processor if isinstance(processor, ProcessorMixin) else None


def _video_metadata(video: Media) -> VideoMetadata:
    num_frames, height, width, _ = video.data.shape
    fps = video.rate or 1.0
    return VideoMetadata(
        total_num_frames=num_frames,
        fps=fps,
        width=width,
        height=height,
        duration=num_frames / fps,
        frames_indices=list(range(num_frames)),
    )
