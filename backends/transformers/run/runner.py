"""What the stepper needs of a model, however that is run."""

from abc import ABC, abstractmethod
from contextlib import AbstractContextManager, nullcontext
from typing import TYPE_CHECKING, Any

from numpy.typing import NDArray

from ..sample.decoder_rules import DecoderRules
from ..sample.rules import Rows, Sampler
from ..schedule.sequence import Chunk

if TYPE_CHECKING:
    from .media import MediaProcessor


class Runner(ABC):
    sampler: Sampler
    """The one that takes this runner's kind of rows."""
    device_name: str
    dtype_name: str
    vocab_size: int
    hidden_size: int
    weight_bytes: int
    adapter_names: frozenset[str] = frozenset()
    media: "MediaProcessor | None" = None
    decoder_rules: DecoderRules | None = None
    """Set for an encoder-decoder model, and for no other."""
    is_paged = True
    """Whether sequences keep their state in the scheduler's memory, as the prefix cache needs."""
    takes_drafts = True
    """Whether computed tokens can be taken back, as speculation needs. Recurrent state cannot."""
    takes_embeddings = True
    resumes_prompts = True
    """Whether the model takes several tokens at once on top of a cache. Some do not."""
    rope_switch: int | None = None
    """The length past which LongRoPE changes its frequencies, and so every cached key."""

    @abstractmethod
    def batches(self, chunks: list[Chunk]) -> list[list[Chunk]]:
        """Divide a step's chunks into forward passes."""

    @abstractmethod
    def run(self, chunks: list[Chunk]) -> list[Rows]:
        """Each chunk's `num_outputs` rows: logits or, for pooling, the last hidden states.

        A batch of several chunks that raises leaves them fit to be run again.
        """

    @abstractmethod
    def to_numpy(self, rows: Rows) -> NDArray[Any]:
        """A float32 copy."""

    def running(self) -> AbstractContextManager[None]:
        """The context in which the step thread spends its life."""
        return nullcontext()

    def is_out_of_memory(self, error: Exception) -> bool:
        """Classify a failed step. This raises if the device is no longer fit for any request."""
        return isinstance(error, MemoryError)
