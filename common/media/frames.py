"""Shows a video to a model that knows only images, as one image for each sampled frame."""

import re
from collections.abc import Sequence
from dataclasses import replace

from ..chat.messages import MediaSlot, Message
from ..engine import Media
from ..engine.tensor import Tensor
from ..errors import InvalidRequest

VIDEO_MARK = "\ufdd2\ufdd3"
"""Stands in as the video placeholder that such a model lacks."""


def mark_videos(messages: Sequence[Message]) -> list[Message]:
    """Its template would drop a video's slot, so the slot becomes text."""
    slot = MediaSlot("video")
    return [
        replace(message, content=tuple(VIDEO_MARK if p == slot else p for p in message.parts))
        for message in messages
    ]


def spread_videos(
    prompt: str, media: Sequence[Media], image_placeholder: str
) -> tuple[str, tuple[Media, ...]]:
    """The prompt with a placeholder for each frame, and the images in their order in it."""
    queues = {
        VIDEO_MARK: (_frames(item) for item in media if item.modality == "video"),
        image_placeholder: ([item] for item in media if item.modality == "image"),
    }
    images: list[Media] = []

    def spread(match: re.Match[str]) -> str:
        if (frames := next(queues[match[0]], None)) is None:
            raise InvalidRequest("the prompt has more media placeholders than items; remove some")
        images.extend(frames)
        return image_placeholder * len(frames)

    prompt = re.sub("|".join(map(re.escape, queues)), spread, prompt)
    return prompt, (*images, *(item for item in media if item.modality == "audio"))


def _frames(video: Media) -> list[Media]:
    return [
        Media("image", Tensor.from_numpy(frame), f"{video.digest}-{index}")
        for index, frame in enumerate(video.data.to_numpy())
    ]
