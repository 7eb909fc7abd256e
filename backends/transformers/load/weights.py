"""Maps a checkpoint's safetensors files, and arranges their tensors for the compiled step.

The matrices are never copied. Processes that serve one checkpoint share its pages, and the system
can drop and reread them under pressure.
"""

import json
import math
import mmap
from itertools import accumulate, pairwise
from pathlib import Path

import numpy as np

from ....common.config.checkpoint import read_json
from ..kernels.cpu.decoder import Blueprint, Norm, Projection, Weights
from ..kernels.cpu.library import Array, Matrix, Unavailable, widen
from .families import Family

DTYPES = {"F32": np.float32, "F16": np.float16, "BF16": np.uint16}
EMBEDDING = "model.embed_tokens"
HEAD = "lm_head"


def weight_files(folder: Path) -> list[Path]:
    """The files that transformers would load."""
    if (single := folder / "model.safetensors").is_file():
        return [single]
    if index := read_json(folder / "model.safetensors.index.json"):
        return [folder / name for name in sorted(set(index["weight_map"].values()))]
    raise Unavailable("its weights are not in safetensors format")


def map_tensors(folder: Path) -> dict[str, Array]:
    """The float tensors, as read-only views of the files. The safetensors package would copy."""
    tensors: dict[str, Array] = {}
    for path in weight_files(folder):
        try:
            with path.open("rb") as file:
                data = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
            start = 8 + int.from_bytes(data[:8], "little")
            for name, entry in json.loads(data[8:start]).items():
                if name != "__metadata__" and (dtype := DTYPES.get(entry["dtype"])):
                    count, offset = math.prod(entry["shape"]), start + entry["data_offsets"][0]
                    flat = np.frombuffer(data, dtype, count, offset)
                    tensors[name] = flat.reshape(entry["shape"])
        except (OSError, ValueError, KeyError) as error:
            raise Unavailable(f"{path.name} cannot be read ({error})") from None
    return tensors


def arrange_weights(tensors: dict[str, Array], family: Family, blueprint: Blueprint) -> Weights:
    """Every shape is checked here, since the kernels trust them."""
    reader, dim = _Reader(tensors, family), blueprint.head_dim
    embedding = find_embedding(tensors, family)
    vocab_size, size = embedding.shape
    q_size, kv_size = blueprint.num_heads * dim, blueprint.num_kv_heads * dim
    inner = reader.tensor(f"model.layers.0.{family.down}.weight", size, None).shape[1]
    norms: list[dict[str, Norm]] = []
    projections: list[Projection] = []
    for layer in (f"model.layers.{index}." for index in range(len(blueprint.windows))):
        norms.append(
            {
                role: reader.norm(layer + name, dim if role in ("q_norm", "k_norm") else size)
                for role, name in family.norms.items()
            }
        )
        projections += [
            reader.projection(layer, family.qkv, [q_size, kv_size, kv_size], size),
            reader.projection(layer, (family.output,), [size], q_size),
            reader.projection(layer, family.gate_up, [inner] * (1 + family.is_gated), size),
            reader.projection(layer, (family.down,), [size], inner),
        ]
    head = HEAD if f"{HEAD}.weight" in tensors else EMBEDDING
    projections.append(reader.projection("", (head,), [vocab_size], size))
    return Weights(embedding, norms, reader.norm(family.final_norm, size), projections)


def find_embedding(tensors: dict[str, Array], family: Family) -> Array:
    return _Reader(tensors, family).tensor(f"{EMBEDDING}.weight", None, None)


class _Reader:
    def __init__(self, tensors: dict[str, Array], family: Family) -> None:
        self._tensors = tensors
        self._family = family

    def tensor(self, name: str, *shape: int | None) -> Array:
        """None in `shape` allows any size."""
        if (found := self._tensors.get(name)) is None:
            raise Unavailable(f"its checkpoint has no float tensor {name}")
        if found.ndim != len(shape) or any(
            wanted not in (None, size) for wanted, size in zip(shape, found.shape, strict=True)
        ):
            raise Unavailable(f"{name} has the unexpected shape {list(found.shape)}")
        return found

    def norm(self, name: str, size: int) -> Norm:
        weight = widen(self.tensor(f"{name}.weight", size)) + self._family.norm_offset
        return Norm(weight, self._bias(name, size))

    def projection(
        self, layer: str, names: tuple[str, ...], sizes: list[int], num_inputs: int
    ) -> Projection:
        """One matrix for each of `sizes`, cut from a fused one if there is only one name."""
        cuts = [sizes] if len(names) == 1 else [[size] for size in sizes]
        matrices: list[Matrix] = []
        for name, parts in zip(names, cuts, strict=True):
            weights = self.tensor(f"{layer}{name}.weight", sum(parts), num_inputs)
            bias = self._bias(layer + name, sum(parts))
            matrices += [
                Matrix.of_floats(weights[start:end], None if bias is None else bias[start:end])
                for start, end in pairwise(accumulate(parts, initial=0))
            ]
        if len({matrix.format for matrix in matrices}) > 1:
            raise Unavailable(f"the matrices of {layer}{names[0]} differ in dtype")
        return tuple(matrices)

    def _bias(self, name: str, size: int) -> Array | None:
        name = f"{name}.bias"
        return widen(self.tensor(name, size)) if name in self._tensors else None
