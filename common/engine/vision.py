"""The requests and results of a vision encoder: images in, input embeddings out."""

from msgspec import Struct

from .tensor import Tensor


class EncodeRequest(Struct, frozen=True, tag=True):
    """One pass of the vision tower."""

    images: list[Tensor]
    """Each uint8 [height, width, 3]."""


class ImageEmbedding(Struct, frozen=True):
    rows: Tensor
    """[tokens, width]. Deepstack features follow the tower's output on the last axis."""
    grid: list[int]
    """The image's size in patches, as its processor gives it: [time, height, width] for Qwen."""
    original_size: list[int] | None = None
    """[width, height] in pixels, for the models whose prompt states it."""


class RemoteWrite(Struct, frozen=True, tag=True):
    """Bytes for a buffer that a prefill server has registered with Mooncake."""

    data: bytes
    session_id: str
    buffer_address: int
