"""Images, video and audio, through the checkpoint's own processor."""

import hashlib
import threading
from collections.abc import Sequence
from typing import Any
from weakref import WeakValueDictionary

import torch
from PIL import Image
from transformers import PreTrainedModel
from transformers.video_utils import VideoMetadata

from .....common.config.schema import ModelConfig
from .....common.engine import Feature, Media, Modality
from .....common.errors import InvalidRequest, Unsupported
from ....shared.audio import check_heard_whole
from ...batch.media import LONGEST_SPAN, Encoding, MediaInputs, MediaItem
from .. import private
from ..lora import LoraAdapters
from .towers import Towers, media_positions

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


def modalities(model: PreTrainedModel) -> list[Modality]:
    # A text-only model may inherit the list from its family; it has no encoder's config, though.
    declared = model.input_modalities if model.config.sub_configs else ()
    return [modality for modality in FEATURES if modality in declared]


def has_own_masks(model: PreTrainedModel) -> bool:
    """Whether media may change which tokens see each other."""
    return hasattr(model, "create_masks_for_generate")


class MediaProcessor:
    def __init__(
        self,
        config: ModelConfig,
        model: PreTrainedModel,
        processor: Any,
        adapters: LoraAdapters | None = None,
    ) -> None:
        self._model: Any = model
        self._towers = Towers(model, adapters)
        self._kwargs = config.settings.mm_processor_kwargs or {}
        self._limits = config.settings.media_limits
        self._processor = processor
        # Processors reconfigure their tokenizer at each call, and one image can take much memory.
        self._lock = threading.Lock()
        self._in_use = WeakValueDictionary[object, MediaInputs]()
        self.features = frozenset(
            FEATURES[modality]
            for modality in modalities(model)
            if any(hasattr(self._processor, part) for part in PROCESSOR_PARTS[modality])
        )

    def process(
        self, text: str, media: Sequence[Media], *, is_paged: bool, adapter: str | None = None
    ) -> tuple[list[int], MediaInputs]:
        """Open sequences with the same prompt, such as a request's `n`, share one result.

        They must have the same LoRA adapter, since the items go on to hold their encodings.
        """
        key = text, _digest(media), is_paged, adapter
        with self._lock:
            inputs = self._in_use[key] = self._in_use.get(key) or self._process(
                text, media, is_paged
            )
        return list(inputs.token_ids), inputs

    def encode(self, item: MediaItem, adapter: str | None) -> Encoding:
        return self._towers.encode(item, adapter)

    def _process(self, text: str, media: Sequence[Media], is_paged: bool) -> MediaInputs:
        for modality in FEATURES:
            self._check(modality, sum(item.modality == modality for item in media), text)
        tensors = self._run_processor(text, media)
        token_ids = tensors["input_ids"][0].tolist()
        check_heard_whole(self._processor, media, self._kwargs)
        if not is_paged:
            return MediaInputs(tuple(token_ids), [MediaItem(_digest(media), tensors, [])])
        whole = MediaItem(_digest(media), tensors, media_positions(self._model, token_ids))
        items = self._split_images(media, whole.positions) or [whole]
        rope_positions = self._rope_positions(tensors)
        return MediaInputs(tuple(token_ids), items, rope_positions, *self._spans(tensors))

    def image_prompt(self) -> str:
        """A short text with the placeholder for one image."""
        return self._placeholder("image") or ""

    def _run_processor(self, text: str, media: Sequence[Media]) -> dict[str, Any]:
        items: dict[Modality, list[Media]] = {
            kind: [item for item in media if item.modality == kind] for kind in FEATURES
        }
        try:
            return dict(self._processor(text=[text], **self._arguments(items)))
        except (ValueError, TypeError, IndexError, RuntimeError) as error:
            raise InvalidRequest(f"the model's processor refused the media: {error}") from error

    def _split_images(self, media: Sequence[Media], positions: list[int]) -> list[MediaItem]:
        """An item for each image, so that a turn which adds one does not encode the others again.

        There are none if the processor treats an image differently in company.
        """
        if len(media) == 1 or any(each.modality != "image" for each in media):
            return []
        items, start = [], 0
        for image in media:
            tensors = self._run_processor(self.image_prompt(), [image])
            end = start + len(media_positions(self._model, tensors["input_ids"][0].tolist()))
            items.append(MediaItem(_digest([image]), tensors, positions[start:end]))
            start = end
        return items if start == len(positions) else []

    def _rope_positions(self, tensors: dict[str, Any]) -> list[list[int]]:
        positions = private.prompt_position_ids(
            self._towers.shell, tensors["input_ids"], dict(tensors)
        )
        return positions[:, 0].T.tolist() if positions.ndim == 3 else []

    def _spans(self, tensors: dict[str, Any]) -> tuple[list[range], frozenset[str]]:
        """Ask the model's own masks which tokens see the next one, and in which types of layer."""
        if not has_own_masks(self._model):
            return [], frozenset()
        shell, length = self._towers.shell, tensors["input_ids"].shape[1]
        given = {"attention_mask": torch.ones(1, length), "cache": None, "position_ids": None}
        rules = shell.create_masks_for_generate(
            shell.config, torch.empty(1, length, 0), **tensors | given, is_first_iteration=True
        )
        rules = rules if isinstance(rules, dict) else {"full_attention": rules}
        zero, positions = torch.tensor(0), torch.arange(length - 1)
        ahead = {kind: rule(zero, zero, positions, positions + 1) for kind, rule in rules.items()}
        sees_next = torch.stack(list(ahead.values())).any(0).int()
        edges = torch.nn.functional.pad(sees_next, (1, 1)).diff().nonzero().view(-1, 2).tolist()
        spans = [range(start, last + 1) for start, last in edges]
        if (longest := max(map(len, spans), default=0)) > LONGEST_SPAN:
            raise InvalidRequest(
                f"{longest} tokens of this prompt must be computed together, over the limit of "
                f"{LONGEST_SPAN}; send smaller media"
            )
        return spans, frozenset(kind for kind, sees in ahead.items() if sees.any())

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


def _digest(media: Sequence[Media]) -> bytes:
    described = [(item.modality, item.digest, item.data.shape, item.rate) for item in media]
    return hashlib.sha256(repr(described).encode()).digest()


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
