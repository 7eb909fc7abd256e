"""A media item as a request carries it, before it is decoded."""

from dataclasses import dataclass

from ..engine import Modality


@dataclass(frozen=True, slots=True)
class InlineMedia:
    modality: Modality
    data: str | bytes
    """Base64 or a data URI; or the file itself."""
    label: str
    """What the caller knows it as ("Images[2]"), for errors."""
    is_pdf: bool = False
    """A PDF stands where an image of its pages would, until its text takes that place."""
    heading: str = ""
    """What goes before that text, such as the document's title."""
    is_result: bool = False
    """A tool returned it, so if it cannot be decoded it is left out, and is not refused."""
