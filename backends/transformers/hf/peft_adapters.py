"""Adapters that are more than pairs of matrices, such as DoRA, on PEFT's own layers."""

import threading
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any

from peft import PeftConfig, PeftModel
from peft.tuners.lora import LoraLayer
from safetensors import SafetensorError
from transformers import PreTrainedModel

from ....common.config.schema import ALL_ADAPTERS, LoraAdapter
from ....common.errors import LoadError
from ..batch.sequence import Chunk
from .lora import LoraAdapters


class PeftAdapters(LoraAdapters):
    """PEFT switches the whole model, so each adapter's requests get a forward pass of their own."""

    def __init__(self, model: PreTrainedModel, adapters: Sequence[LoraAdapter]) -> None:
        super().__init__(model, {})
        self._lock = threading.Lock()  # Media towers run on another thread.
        # PEFT's names are parts of a module's path, so they cannot be the user's.
        self._keys = {each.name: [f"adapter{index}"] for index, each in enumerate(adapters)}
        try:
            peft = PeftModel(model, PeftConfig.from_pretrained(adapters[0].path), "adapter0")
            self._tuner: Any = peft.base_model
            for adapter in adapters:
                _load(peft, adapter, *self._keys[adapter.name])
            if len(adapters) > 1:
                self._keys[ALL_ADAPTERS] = list(peft.peft_config)
            for name in (*self._keys, None):  # PEFT cannot sum some adapters, and says so here.
                self._switch(name)
        except (OSError, ValueError, RuntimeError, SafetensorError) as error:
            raise LoadError(
                f"PEFT cannot apply the adapters: {error}; use the base model that they were "
                "trained on, or merge them into it"
            ) from error
        model.eval()
        self.names, self.can_mix = frozenset(self._keys), False

    def applied(self, chunks: list[Chunk]) -> AbstractContextManager[None]:
        return self.only(chunks[0].sequence.adapter)

    @contextmanager
    def only(self, name: str | None) -> Iterator[None]:
        with self._lock:
            if name != self._current:
                self._switch(name)
            yield

    def _switch(self, name: str | None) -> None:
        if name is None:
            self._tuner.disable_adapter_layers()
        else:
            self._tuner.enable_adapter_layers()
            self._tuner.set_adapter(self._keys[name], inference_mode=True)
        self._current = name


def _load(peft: PeftModel, adapter: LoraAdapter, key: str) -> None:
    report = peft.load_adapter(adapter.path, key)
    if unfit := report.missing_keys or report.unexpected_keys:
        raise ValueError(f"{adapter.name!r} and the model disagree on {unfit[0]}")
    for layer in peft.modules():
        if isinstance(layer, LoraLayer):
            layer.set_scale(key, adapter.scale)
