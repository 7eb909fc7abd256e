"""Refuses a clip of which a model would hear only the start."""

import functools
import threading
from bisect import bisect_left
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ...common.config.schema import ModelConfig
from ...common.engine import Media
from ...common.errors import InvalidRequest

SAFE_SECONDS = 10
"""Every model hears this much."""
TAIL_SECONDS = 0.25
_lock = threading.Lock()


def check_heard_whole(processor: Any, media: Sequence[Media], options: Mapping[str, Any]) -> None:
    """Processors cut a long clip without a word, and each keeps its limit in another place.

    So the processor is tried: if the clip's end makes no difference to it, the end is not heard.
    """
    for item in _long_clips(media):
        samples, rate = item.data.to_numpy(), round(item.rate)
        is_cut = functools.partial(_is_cut, processor, options, samples, rate)
        if is_cut(seconds := len(samples) / rate):
            limit = bisect_left(range(int(seconds) + 1), True, SAFE_SECONDS, key=is_cut) - 1
            raise InvalidRequest(
                f"this model hears only the first {limit} seconds of a clip, and one has "
                f"{seconds:.1f}; send it as several clips of at most {limit} seconds"
            )


def check_audio(config: ModelConfig, media: Sequence[Media]) -> None:
    """The same, for an engine that keeps its processor to itself. It blocks."""
    if _long_clips(media):
        with _lock:
            processor = _load_processor(config.checkpoint.path, config.settings.trust_remote_code)
            check_heard_whole(processor, media, config.settings.mm_processor_kwargs or {})


def _long_clips(media: Sequence[Media]) -> list[Media]:
    clips = (item for item in media if item.modality == "audio")
    return [clip for clip in clips if clip.data.shape[0] > SAFE_SECONDS * clip.rate]


@functools.cache
def _load_processor(path: str, trust_remote_code: bool) -> Any:
    from transformers import AutoProcessor

    try:
        return AutoProcessor.from_pretrained(path, trust_remote_code=trust_remote_code)
    except (OSError, ValueError):  # The engine has a processor of its own for this family.
        return None


def _is_cut(
    processor: Any, options: Mapping[str, Any], samples: NDArray[Any], rate: int, seconds: float
) -> bool:
    if not (placeholder := getattr(processor, "audio_token", None)):
        return False
    clip = samples[: round(seconds * rate)].copy()
    other, size = clip.copy(), round(TAIL_SECONDS * rate)
    other[-size:] += np.random.default_rng(0).uniform(-0.5, 0.5, size)
    arguments = {**options, "text": [placeholder], "sampling_rate": rate, "return_tensors": "pt"}
    try:
        first, second = (processor(audio=[each], **arguments) for each in (clip, other))
    except (ValueError, TypeError):  # It takes audio in some other way, which cannot be tried.
        return False
    return all(np.array_equal(first[name], second[name]) for name in first)
