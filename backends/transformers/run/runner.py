"""What the two ways of running a model, paged and plain, have in common."""

import inspect
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import Tensor
from transformers import PreTrainedModel

from ..schedule.sequence import Chunk
from .lora import Adapters


class Runner(ABC):
    resumes_prompts = True
    """Whether the model takes several tokens at once on top of a cache. Some do not."""

    def __init__(self, model: PreTrainedModel, adapters: Adapters) -> None:
        self.model: Any = model
        self.adapters = adapters
        self.device = model.device
        self.parameters = frozenset(inspect.signature(model.forward).parameters)

    @abstractmethod
    def batches(self, chunks: list[Chunk]) -> list[list[Chunk]]:
        """Divide a step's chunks into forward passes."""

    @abstractmethod
    def run(self, chunks: list[Chunk]) -> list[Tensor]:
        """Each chunk's `num_outputs` rows: logits or, for pooling, the last hidden states.

        A batch of several chunks that raises leaves them fit to be run again.
        """

    @contextmanager
    def recording_hidden_states(self, is_wanted: bool) -> Iterator[list[Tensor]]:
        """Collects the decoder's output, [tokens, hidden size], of each forward pass inside."""
        recorded: list[Tensor] = []
        if not is_wanted:
            yield recorded
            return
        decoder = self.model.get_decoder()
        decoder = self.model.base_model if decoder is self.model else decoder
        with decoder.register_forward_hook(lambda _, __, output: recorded.append(output[0][0])):
            yield recorded
