"""Matrix products of torch tensors, by the store's matrices."""

import mmap
from collections.abc import Sequence

import torch

from ...native.library import Kernels, c_matrices
from ...weights.module import Linear
from ...weights.store import Store
from ...weights.tensor import Array, Tensor

Stack = Sequence[Tensor]
"""One layer's weight, or that of each expert."""
FLOAT_BYTES = 4


class Product(torch.nn.Module):
    """Layers that read one input. Their outputs lie side by side."""

    def __init__(
        self,
        kernels: Kernels,
        stacks: Sequence[Stack],
        *,
        min_bits: int = 4,
        shares_input: bool = True,
    ) -> None:
        """Without `shares_input`, a channel means something else to each expert."""
        super().__init__()
        self.shares_input = shares_input
        self.num_experts = len(stacks[0])
        self.weight_bytes = 0
        self.energies: dict[str, Array] | None = None
        """While this is set, it gains what `Store.calibrate` gives."""
        self._kernels, self._stacks, self._min_bits = kernels, stacks, min_bits

    def load(self, store: Store) -> None:
        layers = [Linear(each) for stack in self._stacks for each in stack]
        self._matrices = store.load(layers, min_bits=self._min_bits)
        self._structs = c_matrices(self._matrices)
        self.weight_bytes = sum(matrix.weights.nbytes for matrix in self._matrices)

    def forward(self, x: torch.Tensor, counts: Sequence[int] | None = None) -> torch.Tensor:
        """For experts, `x` is sorted by expert, and `counts` says how many rows each has."""
        num_inputs = self._stacks[0][0].shape[1]
        if x.shape[-1] != num_inputs:  # The kernels trust their sizes.
            raise RuntimeError(f"a linear layer of {num_inputs} inputs got {x.shape[-1]}")
        x = x.float().contiguous()
        counts = counts or [x.numel() // num_inputs]
        outputs = [x.new_empty(*x.shape[:-1], stack[0].shape[0]) for stack in self._stacks]
        for index, output in enumerate(outputs):
            source, target = x.data_ptr(), output.data_ptr()
            for matrix, count in enumerate(counts, start=index * len(counts)):
                if count:
                    self._kernels.linear(self._structs + matrix, source, count, target)
                    source += count * num_inputs * FLOAT_BYTES
                    target += count * output.shape[-1] * FLOAT_BYTES
        if self.energies is not None:
            self._measure(x.view(-1, num_inputs), self.energies)
        return outputs[0] if len(outputs) == 1 else torch.cat(outputs, -1)

    def _measure(self, rows: torch.Tensor, energies: dict[str, Array]) -> None:
        squares = rows.square()
        first = self._stacks[0][0]
        energies[first.name] = (squares / (squares.sum(-1, keepdim=True) + 1e-30)).sum(0).numpy()
        if first.file:  # Or calibration would end with all of it resident.
            first.file.madvise(mmap.MADV_DONTNEED)
