"""LoRA adapters, arranged by the linear layer that they change."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np

from ....common.config.schema import ALL_ADAPTERS
from ...shared.lora import Factors, unwrapped
from .tensor import Array, Tensor, Unavailable


@dataclass(frozen=True, slots=True, eq=False)
class Lora:
    """Under each of these adapters, a layer's output gains `x @ a.T @ b.T`."""

    module: str
    adapters: tuple[str, ...]
    a: list[Tensor]
    b: list[Tensor]

    def __getitem__(self, rows: int | slice | Array) -> "Lora":
        return replace(self, b=[each[rows] for each in self.b])

    def choose(self, adapter: str | None) -> list[int]:
        """For each of `adapters`, its index if it applies to such a request, and otherwise -1."""
        return [
            i if adapter in (name, ALL_ADAPTERS) else -1 for i, name in enumerate(self.adapters)
        ]


def arrange_loras(adapters: Mapping[str, Factors]) -> dict[str, Lora]:
    """By each module's name within the language model. The sum needs no matrices of its own."""
    by_module: dict[str, dict[str, tuple[Array, Array]]] = {}
    for name, factors in adapters.items():
        for module, pair in factors.items() if name != ALL_ADAPTERS else ():
            by_module.setdefault(unwrapped(module), {})[name] = pair
    return {module: _with_one_rank(module, pairs) for module, pairs in by_module.items()}


def check_applied(loras: Mapping[str, Lora], num_rows: Counter[str]) -> None:
    """`num_rows` counts the outputs of each module that its adapters have reached."""
    for module, lora in loras.items():
        if num_rows[module] != lora.b[0].shape[0]:
            raise Unavailable(f"the compiled step cannot apply {lora.adapters[0]!r} to {module}")


def _with_one_rank(module: str, pairs: Mapping[str, tuple[Array, Array]]) -> Lora:
    """Rows of zeros change nothing."""
    rank = max(len(a) for a, _ in pairs.values())
    first = [np.pad(a, ((0, rank - len(a)), (0, 0))) for a, _ in pairs.values()]
    second = [np.pad(b, ((0, 0), (0, rank - len(a)))) for a, b in pairs.values()]
    return Lora(
        module,
        tuple(pairs),
        [Tensor.of(f"{module}.lora_A", each) for each in first],
        [Tensor.of(f"{module}.lora_B", each) for each in second],
    )
