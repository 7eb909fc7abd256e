"""Gives each media item a placeholder in the prompt."""

import re
from collections import deque
from collections.abc import Mapping, Sequence
from dataclasses import replace

from ..chat.messages import MediaSlot, Message
from ..engine import Modality
from ..errors import InvalidRequest

# LocalAI's own markers: the first for each audio and then each image, the second for each video.
LOCALAI_MARKER = re.compile(r"<__media__>|\[vid-\d+\]")


def place_in_messages(messages: Sequence[Message], items: Sequence[Modality]) -> Sequence[Message]:
    """LocalAI does not say which message an item came with, so it goes to the last user turn."""
    if any(message.has_media for message in messages):
        return messages
    turns = [index for index, message in enumerate(messages) if message.role == "user"]
    if not turns:
        raise InvalidRequest("media need a user message to go with; add one")
    last = messages[turns[-1]]
    placed = list(messages)
    placed[turns[-1]] = replace(last, content=(*map(MediaSlot, items), *last.parts))
    return placed


def write_slots(messages: Sequence[Message], placeholders: Mapping[Modality, str]) -> list[Message]:
    """The messages as plain text, with a placeholder where each item stands."""

    def written(part: str | MediaSlot) -> str:
        return part if isinstance(part, str) else placeholders[part.modality]

    return [replace(each, content="".join(map(written, each.parts))) for each in messages]


def place_in_text(
    text: str, items: Sequence[Modality], placeholders: Mapping[Modality, str]
) -> str:
    """Translate LocalAI's markers. Items that have no marker go before the text."""
    missing = _unplaced(text, items, placeholders)
    if unknown := [modality for modality in missing if not placeholders[modality]]:
        raise InvalidRequest(
            f"this model's {unknown[0]} placeholder is unknown; send messages, not a raw prompt"
        )
    videos = deque[Modality](modality for modality in missing if modality == "video")
    others = deque[Modality](sorted(modality for modality in missing if modality != "video"))

    def translate(marker: re.Match[str]) -> str:
        queue = videos if marker[0].startswith("[") else others
        return placeholders[queue.popleft()] if queue else marker[0]

    text = LOCALAI_MARKER.sub(translate, text)
    return "".join(placeholders[modality] for modality in (*others, *videos)) + text


def _unplaced(
    text: str, items: Sequence[Modality], placeholders: Mapping[Modality, str]
) -> list[Modality]:
    """The items of each modality whose placeholder the text does not have already."""
    counts: dict[Modality, int] = {
        modality: text.count(mark) if mark else 0 for modality, mark in placeholders.items()
    }
    for modality, count in counts.items():
        if count not in (0, items.count(modality)):
            raise InvalidRequest(
                f"the prompt has {count} {modality} placeholders for {items.count(modality)} "
                f"items; write {placeholders[modality]} once for each, or not at all"
            )
    return [modality for modality in items if not counts[modality]]
