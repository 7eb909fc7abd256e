"""What the runners of transformers' own models have in common."""

import inspect
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor
from transformers import PreTrainedModel

from ...shared.tensors import dtype_name
from ..batch.media import MediaItem
from ..batch.runner import Runner
from ..sample import batched
from .lora import LoraAdapters


class TorchRunner(Runner):
    def __init__(
        self, model: PreTrainedModel, adapters: LoraAdapters, num_logits: int | None = None
    ) -> None:
        """`num_logits` is the width of the model's output, which may leave out a few tokens."""
        self.model: Any = model
        self.adapters = adapters
        self.device = model.device
        self.parameters = frozenset(inspect.signature(model.forward).parameters)
        self.sampler = batched
        self.device_name = str(model.device)
        self.dtype_name = dtype_name(model.dtype)
        num_embeddings, self.hidden_size = self.model.get_input_embeddings().weight.shape
        self.vocab_size = min(num_embeddings, num_logits or num_embeddings)
        self.weight_bytes = _weight_bytes(model)
        self.adapter_names = adapters.names
        self.rope_switch = rope_switch(model)
        # Gemma 4 also looks up each token's id in every layer, so embeddings alone are not enough.
        text_config = model.config.get_text_config(decoder=True)
        self.takes_embeddings = not getattr(text_config, "hidden_size_per_layer_input", 0)

    def to_numpy(self, rows: Tensor) -> NDArray[Any]:
        return rows.to("cpu", torch.float32, copy=True).numpy()

    @contextmanager
    def running(self) -> Iterator[None]:
        if self.device.type == "cuda":
            torch.cuda.set_device(self.device)
        with torch.inference_mode():
            yield

    def is_out_of_memory(self, error: Exception) -> bool:
        if self.device.type == "cuda":
            torch.cuda.synchronize()  # After a device-side fault, this raises too.
        is_typed = isinstance(error, torch.OutOfMemoryError | MemoryError)
        return is_typed or "allocate memory" in str(error)

    @contextmanager
    def recording_hidden_states(self, is_wanted: bool) -> Iterator[list[Tensor]]:
        """Collects the decoder's output, [tokens, hidden size], of each forward pass inside."""
        recorded: list[Tensor] = []
        if not is_wanted:
            yield recorded
            return
        decoder = self.model.get_decoder()
        if decoder is self.model or hasattr(decoder, "lm_head"):
            decoder = getattr(decoder, "model", decoder.base_model)
        with decoder.register_forward_hook(lambda _, __, output: recorded.append(output[0][0])):
            yield recorded


def _weight_bytes(model: PreTrainedModel) -> int:
    """What torch does not hold itself says how large it is."""
    tensors = [*model.parameters(), *model.buffers()]
    own = sum(each.nbytes for each in tensors if not hasattr(each, "weight_bytes"))
    return own + sum(getattr(each, "weight_bytes", 0) for each in (*tensors, *model.modules()))


def rope_switch(model: PreTrainedModel) -> int | None:
    """The length past which LongRoPE changes its frequencies, and so every cached key."""
    rope = getattr(model.config.get_text_config(decoder=True), "rope_parameters", None) or {}
    if rope.get("rope_type") == "longrope":
        return rope["original_max_position_embeddings"]
    return None


def to_model(model: PreTrainedModel, item: MediaItem) -> dict[str, Any]:
    """The processor's output on the model's device, with pixels and samples in its dtype."""
    return {
        name: value.to(model.device, model.dtype if value.is_floating_point() else None)
        if isinstance(value, torch.Tensor)
        else value
        for name, value in item.tensors.items()
    }
