"""The tensors of the paged KV cache, and what each attention layer asks of them."""

from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from ...batch.sequence import Sequence


@dataclass(frozen=True, slots=True)
class LayerSpec:
    num_heads: int
    num_kv_heads: int
    head_dim: int
    scale: float
    window: int | None
    """The most positions that a token sees, itself included; None is all."""
    dtype: torch.dtype
    is_chunked: bool = False
    """Whether windows begin at multiples of their size, as Llama 4's do, instead of sliding."""
    softcap: float | None = None
    sinks: Tensor | None = field(default=None, compare=False)
    """For each head, a score that takes part in the softmax and has no value."""
    is_latent: bool = False
    """Whether the keys serve as the values too."""
    shares: int | None = None
    """The earlier layer whose keys and values this one reads, if it has none of its own."""

    @property
    def is_sliding(self) -> bool:
        return self.window is not None

    @property
    def layer_type(self) -> str:
        """The name that transformers has for it."""
        if self.window is None:
            return "full_attention"
        return "chunked_attention" if self.is_chunked else "sliding_attention"

    @property
    def bytes_per_token(self) -> int:
        num_tensors = 0 if self.shares is not None else 1 if self.is_latent else 2
        return num_tensors * self.num_kv_heads * self.head_dim * self.dtype.itemsize

    def first_seen(self, position: int) -> int:
        if self.window is None:
            return 0
        if self.is_chunked:
            return position - position % self.window
        return max(position + 1 - self.window, 0)


@dataclass(frozen=True, slots=True)
class LayerCache:
    spec: LayerSpec
    keys: Tensor
    values: Tensor
    """Both [1, kv heads, slots, dim]. Block b holds the slots from b * block_size on."""

    @property
    def num_slots(self) -> int:
        return self.keys.shape[2]


class KVCache:
    """Its memory is never initialised, so a CPU commits each page only when it is first written.

    Nothing may read a slot that its sequence has not written, even under a mask: it may hold NaN.
    """

    def __init__(
        self,
        specs: list[LayerSpec],
        num_blocks: int,
        block_size: int,
        device: torch.device,
        num_window_blocks: int | None = None,
    ) -> None:
        self.block_size = block_size
        self.device = device
        self.spare_blocks = {False: num_blocks, True: num_window_blocks or num_blocks}
        """By `is_sliding`: one block beyond the pool's, where a CUDA graph's padding rows write."""
        self.kinds = sorted({spec.is_sliding for spec in specs})
        """The values of `is_sliding` that its layers have. Each has block tables of its own."""
        self.layers: list[LayerCache] = []
        for spec in specs:
            if spec.shares is not None:
                keys, values = self.layers[spec.shares].keys, self.layers[spec.shares].values
            else:
                keys = self._allocate(spec)
                values = keys if spec.is_latent else self._allocate(spec)
            self.layers.append(LayerCache(spec, keys, values))

    def slots(self, sequence: Sequence, start: int, end: int, *, is_sliding: bool) -> list[int]:
        blocks, size = sequence.block_table(is_sliding=is_sliding), self.block_size
        return [blocks[position // size] * size + position % size for position in range(start, end)]

    def locate(self, blocks: list[int], start: int, end: int) -> slice | Tensor:
        """The slots of these positions: as a slice if they are adjacent, which needs no copy."""
        size = self.block_size
        used, offset = blocks[start // size : -(-end // size)], start % size
        if used == list(range(used[0], used[0] + len(used))):
            return slice(used[0] * size + offset, used[0] * size + offset + end - start)
        return self.slot_tensor(blocks, start, end).to(self.device)

    def slot_tensor(self, blocks: list[int], start: int, end: int) -> Tensor:
        """The slots of a range that may be long."""
        size = self.block_size
        slots = np.array(blocks[start // size : -(-end // size)])[:, None] * size + np.arange(size)
        return torch.from_numpy(slots.ravel()[start % size :][: end - start])

    def _allocate(self, spec: LayerSpec) -> Tensor:
        num_slots = (self.spare_blocks[spec.is_sliding] + 1) * self.block_size
        shape = (1, spec.num_kv_heads, num_slots, spec.head_dim)
        return torch.empty(shape, dtype=spec.dtype, device=self.device)
