"""Checked access to an architecture's keys, which remembers those that nobody asked for."""

import math
import re
import struct
from typing import Any

from ..errors import LoadError, NotServed
from ..json_types import is_list
from .header import Header

MAX_LAYERS, MAX_COUNT = 1024, 1 << 30
LAYER = re.compile(r"blk\.(\d{1,9})\.(.*)")


class Metadata:
    """Keys are given without the architecture's prefix. With no default, a key is required."""

    def __init__(self, header: Header, prefix: str = "") -> None:
        self.header, self._prefix = header, f"{prefix or header.architecture}."
        self.unread = {key for key in header.metadata if key.startswith(self._prefix)}
        # Prediction heads are stored as further layers. They only add speed, and are left out.
        self.num_layers = self._count("block_count") - self._count("nextn_predict_layers", 0)
        self.require(0 < self.num_layers <= MAX_LAYERS, "block_count")
        self.prediction_heads = range(self.num_layers, self._count("block_count"))
        self._kinds = {found[2] for name in header.tensors if (found := LAYER.fullmatch(name))}

    def get(self, key: str, default: Any = None) -> Any:
        self.unread.discard(self._prefix + key)
        if (value := self.header.metadata.get(self._prefix + key, default)) is None:
            raise self.damaged(f"it lacks the key {self._prefix}{key}")
        return value

    def ignore(self, *keys: str) -> None:
        """A key that ends in a dot stands for all that start with it."""
        for key in (self._prefix + each for each in keys):
            self.unread -= (
                {k for k in self.unread if k.startswith(key)} if key[-1] == "." else {key}
            )

    def per_layer(self, key: str, default: int | None = None) -> list[int]:
        value = self.get(key, default)
        values = value[: self.num_layers] if is_list(value) else [value] * self.num_layers
        self.require(len(values) == self.num_layers and all(map(_is_count, values)), key)
        return values

    def count(self, key: str, default: int | None = None) -> int:
        """A size that is the same in all layers that have it. It may be 0 only if `default` is."""
        values = set(self.per_layer(key, default)) - {0}
        self.serve_if(len(values) <= 1, key)
        self.require(bool(values) or default == 0, key)
        return max(values, default=0)

    def counts(self, key: str) -> list[int]:
        values = self.get(key)
        self.require(is_list(values) and all(map(_is_count, values)), key)
        return values

    def number(self, key: str, default: float | None = None) -> float:
        value = self.get(key, default)
        self.require(isinstance(value, int | float) and 0 <= value < math.inf, key)
        return float(value)

    def has(self, tensor: str) -> bool:
        """Whether the model, or any of its layers, has this tensor."""
        return tensor in self.header.tensors or tensor in self._kinds

    def rows(self, tensor: str) -> int:
        if tensor not in self.header.tensors:
            raise self.damaged(f"it lacks the tensor {tensor}")
        return self.header.tensors[tensor].shape[0]

    def factors(self, tensor: str, count: int) -> list[float]:
        """The values of a tensor that holds settings, as RoPE's factors do."""
        info = self.header.tensors.get(tensor)
        if info is None or (info.type, info.shape) != ("F32", (count,)):
            raise self.damaged(f"{tensor} must hold {count} floats")
        with info.path.open("rb") as file:
            file.seek(info.offset)
            values = list(struct.unpack(f"<{count}f", file.read(info.nbytes)))
        if not all(0 < value < math.inf for value in values):
            raise self.damaged(f"{tensor} must hold positive numbers")
        return values

    def require(self, is_valid: bool, key: str) -> None:
        if not is_valid:
            value = self.header.metadata.get(self._prefix + key)
            raise self.damaged(f"{self._prefix}{key} cannot be {value!r:.80}")

    def serve_if(self, is_served: bool, key: str) -> None:
        """For a value that llama.cpp may run, but that the family's config cannot hold."""
        if not is_served:
            value = self.header.metadata.get(self._prefix + key)
            raise NotServed(
                f"Enginebay does not serve GGUF models whose {self._prefix}{key} is {value!r:.80}"
            )

    def damaged(self, problem: str) -> LoadError:
        return LoadError(f"{self.header.path} is damaged: {problem}; download it again")

    def _count(self, key: str, default: int | None = None) -> int:
        self.require(_is_count(value := self.get(key, default)), key)
        return value


def _is_count(value: object) -> bool:
    return isinstance(value, int) and 0 <= value <= MAX_COUNT
