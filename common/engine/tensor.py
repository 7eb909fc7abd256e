"""An array as raw bytes, so that it crosses processes and protocols without conversion."""

import math
from typing import TYPE_CHECKING, Self

from msgspec import Struct

from ..errors import InvalidRequest

if TYPE_CHECKING:
    import numpy as np

ITEM_SIZES = {"float32": 4, "float16": 2, "bfloat16": 2, "uint8": 1}


class Tensor(Struct, frozen=True, tag=True):
    """Row-major and little-endian."""

    dtype: str
    shape: tuple[int, ...]
    data: bytes

    def __post_init__(self) -> None:
        if self.dtype not in ITEM_SIZES:
            raise InvalidRequest(
                f"unknown tensor dtype {self.dtype[:40]!r}; use one of {', '.join(ITEM_SIZES)}"
            )
        num_bytes = math.prod(self.shape) * ITEM_SIZES[self.dtype]
        if min(self.shape, default=0) < 0 or len(self.data) != num_bytes:
            raise InvalidRequest(
                f"a {self.dtype} tensor of shape {list(self.shape)} cannot hold "
                f"{len(self.data)} bytes; correct the shape, the dtype or the data"
            )

    @classmethod
    def from_numpy(cls, array: "np.ndarray") -> Self:
        return cls(array.dtype.name, array.shape, array.tobytes())

    def to_numpy(self) -> "np.ndarray":
        """A read-only view; bfloat16, which numpy lacks, is widened to float32."""
        import numpy as np

        if self.dtype == "bfloat16":
            high_halves = np.frombuffer(self.data, np.uint16).astype(np.uint32)
            return (high_halves << 16).view(np.float32).reshape(self.shape)
        return np.frombuffer(self.data, self.dtype).reshape(self.shape)
