"""What the core asks of an engine."""

from typing import Literal

from msgspec import Struct

from .disaggregation import Disaggregation
from .features import Feature
from .sampling import Sampling
from .tensor import Tensor

Modality = Literal["image", "video", "audio"]
MEDIA_FEATURES = {"image": Feature.IMAGE, "video": Feature.VIDEO, "audio": Feature.AUDIO}


class Media(Struct, frozen=True):
    """A decoded item: uint8 [height, width, 3], uint8 [frames, height, width, 3] or float32 [n]."""

    modality: Modality
    data: Tensor
    digest: str
    """A hash of the content, for cache keys."""
    rate: float = 0.0
    """Frames or samples a second, of `data` as it is."""


class GenerateRequest(Struct, frozen=True, kw_only=True, omit_defaults=True, tag=True):
    token_ids: list[int]
    """With media, one unexpanded placeholder stands for each item. Empty with `embeddings`."""
    sampling: Sampling
    text: str | None = None
    """With media, the prompt that `token_ids` encode, special tokens included."""
    media: tuple[Media, ...] = ()
    embeddings: Tensor | None = None
    """[tokens, hidden size], in place of `token_ids`."""
    grammar: str | None = None
    """In llguidance's Lark dialect."""
    adapter: str | None = None
    """A key of `backends.shared.lora.read_loras`; None is the base model."""
    disaggregation: Disaggregation | None = None
    group: int = 0
    """0 on a lone sequence. The `n` sequences of one request share a number, and differ only in
    their seeds."""


class PoolRequest(Struct, frozen=True, kw_only=True, omit_defaults=True, tag=True):
    """One forward pass. `output` picks the float32 result:

    EMBED            [dim], pooled and normalised as `ModelConfig.checkpoint.pooling` says
    EMBED_TOKENS     [tokens, dim], the last hidden states as they are
    RERANK           [labels], logits
    CLASSIFY_TOKENS  [tokens, labels], logits
    """

    output: Feature
    token_ids: list[int]
    segment_ids: list[int] | None = None
