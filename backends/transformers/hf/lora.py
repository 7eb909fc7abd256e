"""LoRA, chosen for each request. One batch may hold several adapters."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from functools import partial
from itertools import groupby

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from ....common.errors import LoadError
from ...shared.lora import Factors, unwrapped
from ..batch.sequence import Chunk

_active = ContextVar[tuple[tuple[str, slice], ...]]("adapters", default=())
"""The rows that each adapter takes in this thread's forward pass. Towers run on another."""
Pairs = dict[str, tuple[Tensor, Tensor]]
"""One module's A.T and B.T, by the adapter's name."""


class LoraAdapters:
    """Adds `x @ A.T @ B.T` to each adapted layer's output, in the rows that asked for it."""

    def __init__(self, model: PreTrainedModel, factors: dict[str, Factors]) -> None:
        self.names = frozenset(factors)
        self._model = model
        self._by_module: dict[str, Pairs] = {}
        modules = dict(model.named_modules())
        paths = {unwrapped(path): path for path in modules}
        for name, layers in factors.items():
            for stored, (a, b) in layers.items():
                path = paths.get(unwrapped(stored), stored)
                _check_fit(name, path, modules.get(path), (a.shape[1], b.shape[0]))
                self._by_module.setdefault(path, {})[name] = (
                    torch.tensor(a.T).to(model.device, model.dtype),
                    torch.tensor(b.T).to(model.device, model.dtype),
                )
        # The output layer and experts see only some tokens, so their rows cannot be told apart.
        head = model.get_output_embeddings()
        self.can_mix = not any(modules[p] is head or "expert" in p for p in self._by_module)

    def attach(self) -> None:
        """Hook the model's layers, once nothing will replace them any more."""
        for path, factors in self._by_module.items():
            self._model.get_submodule(path).register_forward_hook(partial(self._add, factors))

    def applied(self, chunks: list[Chunk]) -> AbstractContextManager[None]:
        """For one forward pass over these chunks, in their order."""
        runs = [
            (name, sum(map(len, group)))
            for name, group in groupby(chunks, lambda chunk: chunk.sequence.adapter)
        ]
        active, start = [], 0
        for name, length in runs:
            if name is not None:
                rows = slice(start, start + length) if len(runs) > 1 else slice(None)
                active.append((name, rows))
            start += length
        return _using(*active)

    def only(self, name: str | None) -> AbstractContextManager[None]:
        """For a forward pass whose rows all take one adapter, or none."""
        return _using((name, slice(None))) if name else _using()

    def _add(self, factors: Pairs, _: nn.Module, inputs: tuple[Tensor], output: Tensor) -> None:
        for name, rows in _active.get():
            if name in factors:
                a, b = factors[name]
                x = inputs[0][..., rows, :]
                output[..., rows, :] += x.to(a.dtype) @ a.to(x.device) @ b.to(x.device)


@contextmanager
def _using(*active: tuple[str, slice]) -> Iterator[None]:
    token = _active.set(active)
    try:
        yield
    finally:
        _active.reset(token)


def _check_fit(name: str, path: str, module: nn.Module | None, shape: tuple[int, int]) -> None:
    if isinstance(module, nn.Linear):
        fits = shape == (module.in_features, module.out_features)
    else:
        fits = isinstance(module, Conv1D) and shape == (module.nx, module.nf)
    if not fits:
        raise LoadError(
            f"adapter {name!r} changes {path}, and the model has no linear layer of that name and "
            f"shape {list(shape)}; use the base model that the adapter was trained on"
        )
