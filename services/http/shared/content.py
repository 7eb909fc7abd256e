"""A message's content, from the list of typed parts that every protocol has."""

import itertools
from collections.abc import Callable, Iterable
from typing import Any

from ....common.chat.messages import MediaSlot
from ....common.media.inline import InlineMedia

Part = str | InlineMedia
WireContent = str | list[dict[str, Any]] | None


def image_or_pdf(data: str, field: str) -> InlineMedia:
    """Some clients send a PDF as an image, with its own type in the data URI."""
    is_pdf = data.startswith("data:application/pdf")
    return pdf(data, field) if is_pdf else InlineMedia("image", data, field)


def pdf(data: str, field: str, heading: str = "") -> InlineMedia:
    return InlineMedia("image", data, field, is_pdf=True, heading=heading)


class ContentReader:
    """Reads the contents of one request's messages, and collects their media in order."""

    def __init__(self, read_part: Callable[[dict[str, Any], str], Part]) -> None:
        """`read_part` takes one of the protocol's parts, and its place in the body for errors."""
        self._read_part = read_part
        self.media: list[InlineMedia] = []

    def read(self, content: WireContent, field: str) -> str | tuple[str | MediaSlot, ...]:
        if not isinstance(content, list):
            return content or ""
        return self.join(self._read_part(part, f"{field}[{i}]") for i, part in enumerate(content))

    def join(self, parts: Iterable[Part]) -> str | tuple[str | MediaSlot, ...]:
        """Neighbouring texts get a newline between them, or their words would run together."""
        joined: list[str | MediaSlot] = []
        for is_text, run in itertools.groupby(parts, lambda part: isinstance(part, str)):
            if is_text:
                joined.append("\n".join(text for text in run if isinstance(text, str) and text))
            else:
                items = [item for item in run if isinstance(item, InlineMedia)]
                self.media += items
                joined += [MediaSlot(item.modality) for item in items]
        match joined:
            case []:
                return ""
            case [str(text)]:
                return text
        return tuple(joined)
