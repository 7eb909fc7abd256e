"""What the pooling engine needs of a model, on either runtime."""

from abc import ABC, abstractmethod

from ....common.engine import PoolRequest
from ....common.engine.tensor import Tensor


class FatalError(Exception):
    """Raised by a forward pass after which no other can succeed."""


class Pooler(ABC):
    """A model that embeds, ranks or labels tokens, in one pass over each input."""

    runtime: str
    """As in `EngineInfo`: "compiled", which lays inputs end to end, or "padded"."""
    device_name: str
    dtype_name: str
    vocab_size: int
    hidden_size: int
    weight_bytes: int
    max_tokens: int
    max_rows: int
    """The limits of a batch. An input that is longer goes alone."""

    @abstractmethod
    def forward(self, requests: list[PoolRequest]) -> list[Tensor]: ...
