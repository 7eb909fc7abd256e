"""What the stepper needs of a model, however that is run."""

from abc import ABC, abstractmethod
from contextlib import AbstractContextManager, nullcontext
from typing import Any, Literal, Protocol

from numpy.typing import NDArray

from ....common.engine import TokenLogprob
from ....common.errors import EnginebayError
from .sequence import Chunk, Sequence

Runtime = Literal["compiled", "paged", "unpaged", "encoder-decoder"]
Rows = Any
"""A numpy array or a torch tensor, whichever the runner gives."""


class Sampler(Protocol):
    def sample(self, rows: list[Rows], sequences: list[Sequence]) -> list[int | EnginebayError]:
        """A token for each row of logits, or why it has none. The rows are left as they are."""
        ...

    def score(self, rows: Rows, token_ids: list[int], num_top: list[int]) -> list[TokenLogprob]:
        """Each row's log-probability of its token, with that row's number of alternatives."""
        ...


class Runner(ABC):
    """It is complete when it is constructed: nothing sets these from outside."""

    runtime: Runtime
    sampler: Sampler
    """The one that takes this runner's kind of rows."""
    device_name: str
    dtype_name: str
    vocab_size: int
    hidden_size: int
    weight_bytes: int
    adapter_names: frozenset[str] = frozenset()
    is_paged = True
    """Whether sequences keep their state in the scheduler's memory, as the prefix cache needs."""
    takes_drafts = True
    """Whether computed tokens can be taken back, as speculation needs."""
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
