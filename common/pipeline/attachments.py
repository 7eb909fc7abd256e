"""Puts text in the place of what a model cannot take as media: a PDF, or a tool's picture.

A client can take back a file that its user attached. A tool's result stays in the history, so
refusing it would end the conversation for good. The model gets a note, and can try another way.
"""

import itertools
import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace

from ..chat.messages import Chat, MediaSlot
from ..config.schema import ModelConfig
from ..errors import InvalidRequest
from ..media.inline import InlineMedia
from ..media.pdf import PdfReader
from .request import Request
from .validation import Validator


class Attachments:
    def __init__(self, config: ModelConfig, validator: Validator) -> None:
        self._limits = limits = config.limits
        self._most = config.settings.media_limits | dict.fromkeys(
            ("pdf", "media"), limits.max_media_items
        )
        self._validator = validator
        self._pdfs = PdfReader(limits)

    async def read(self, request: Request) -> Request:
        chat = request.prompt
        if not (request.media and isinstance(chat, Chat)):
            return request
        roles = [m.role for m in chat.messages for part in m.parts if isinstance(part, MediaSlot)]
        if not roles:
            return request  # LocalAI sends media beside the messages, and does not say whose.
        items = [
            replace(item, is_result=role == "tool")
            for item, role in zip(request.media, roles, strict=True)
        ]
        texts = self._notes(items)
        pdfs = [index for index, item in enumerate(items) if item.is_pdf and index not in texts]
        self._limits.check("max_media_items", len(pdfs), "PDFs")
        texts |= {index: await self._read_pdf(items[index]) for index in pdfs}
        return with_texts(replace(request, media=items), texts)

    def _notes(self, items: Sequence[InlineMedia]) -> dict[int, str]:
        """For the tools' items that the model cannot take, or that newer ones leave no room for."""
        counts = Counter(kind for item in items if not item.is_result for kind in _kinds(item))
        notes: dict[int, str] = {}
        for index, item in reversed(list(enumerate(items))):
            if not item.is_result:
                continue
            if not (item.is_pdf or self._validator.takes(item.modality)):
                notes[index] = left_out(item, "you cannot read it")
            elif any(counts[kind] >= self._most.get(kind, math.inf) for kind in _kinds(item)):
                notes[index] = left_out(item, "the conversation has too many")
            else:
                counts.update(_kinds(item))
        return notes

    async def _read_pdf(self, item: InlineMedia) -> str:
        try:
            return item.heading + await self._pdfs.read(item)
        except InvalidRequest:
            if item.is_result:
                return left_out(item, "no text could be read from it")
            raise


def left_out(item: InlineMedia, reason: str) -> str:
    kind = "PDF" if item.is_pdf else item.modality
    return f"[The {kind} that was returned here is left out: {reason}.]"


def with_texts(request: Request, texts: Mapping[int, str]) -> Request:
    """The request with each text in the place of the media item that has its index."""
    chat, indexes = request.prompt, itertools.count()
    assert isinstance(chat, Chat)

    def written(part: str | MediaSlot) -> str | MediaSlot:
        if isinstance(part, MediaSlot) and (index := next(indexes)) in texts:
            return f"\n{texts[index]}\n"
        return part

    messages = [replace(m, content=tuple(map(written, m.parts))) for m in chat.messages]
    kept = [item for index, item in enumerate(request.media) if index not in texts]
    return replace(request, prompt=replace(chat, messages=messages), media=kept)


def _kinds(item: InlineMedia) -> tuple[str, ...]:
    """The counts that it adds to. A PDF becomes text, so it takes no room from other media."""
    return ("pdf",) if item.is_pdf else ("media", item.modality)
