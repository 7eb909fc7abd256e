"""A prompt's images, video and audio, as the loop and the runners see them."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from ....common.engine import Feature, Media

LONGEST_SPAN = 2048
"""The most tokens that may see each other in both directions. Gemma 4's images have up to 1,120."""
Encoding = NDArray[np.float32]
"""[depth, tokens, hidden size]. The first of its layers replaces the input embeddings. Qwen3-VL has
more, which its decoder adds to the output of its first layers."""


@dataclass(eq=False, slots=True)
class MediaItem:
    """What the towers take in one pass: an image, or else all of a prompt's media."""

    key: bytes
    """A digest of the content."""
    tensors: dict[str, Any]
    """The processor's output for a prompt with this item alone."""
    positions: list[int]
    """Where its encoding goes in the sequence. Empty if the runner encodes the item itself."""
    encoded: Encoding | None = None


@dataclass(frozen=True, slots=True, weakref_slot=True)
class MediaInputs:
    """What the checkpoint's processor made of a prompt with media."""

    token_ids: tuple[int, ...]
    """The prompt, with each placeholder expanded."""
    items: list[MediaItem]
    rope_positions: list[list[int]] = field(default_factory=list)
    """For each prompt token, its position on each of M-RoPE's axes. Empty without M-RoPE."""
    spans: list[range] = field(default_factory=list)
    """Runs of tokens that see each other in both directions, and so are computed in one chunk."""
    span_layers: frozenset[str] = frozenset()
    """The types of layer in which they do."""


class MediaEncoder(Protocol):
    """Its methods block, and run beside the step thread."""

    features: frozenset[Feature]

    def process(
        self, text: str, media: Sequence[Media], *, is_paged: bool, adapter: str | None = None
    ) -> tuple[list[int], MediaInputs]:
        """The prompt's ids with each placeholder expanded, and the model's inputs."""
        ...

    def encode(self, item: MediaItem, adapter: str | None) -> Encoding:
        """Called for one item at a time. It ends early if its request is cancelled."""
        ...
