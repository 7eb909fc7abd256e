"""Maps a checkpoint's safetensors files. The safetensors package would copy them.

Processes that serve one checkpoint share its pages, and the system can drop and reread them.
"""

import json
import math
import mmap
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np

from ....common.config.weight_files import weight_files
from .tensor import FLOAT_DTYPES, Array, Format, Tensor, Unavailable

FORMATS = {"F32": Format.F32, "F16": Format.F16, "BF16": Format.BF16, "U8": Format.I8}
MXFP4_GROUP = 32


def safetensors_files(folder: Path) -> list[Path]:
    paths = weight_files(folder)
    if not paths or paths[0].suffix != ".safetensors":
        raise Unavailable("its weights are not in safetensors format")
    return paths


def map_tensors(files: Iterable[Path]) -> dict[str, Tensor]:
    tensors: dict[str, Tensor] = {}
    for path in files:
        try:
            tensors |= {tensor.name: tensor for tensor in _read(path)}
        except (OSError, ValueError, KeyError) as error:
            raise Unavailable(f"{path.name} cannot be read ({error})") from None
    return tensors


def _read(path: Path) -> Iterator[Tensor]:
    with path.open("rb") as file:
        data = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    start = 8 + int.from_bytes(data[:8], "little")
    for name, entry in json.loads(data[8:start]).items():
        if name != "__metadata__" and (format := FORMATS.get(entry["dtype"])) is not None:
            shape, offset = tuple(entry["shape"]), start + entry["data_offsets"][0]
            flat = np.frombuffer(data, FLOAT_DTYPES.get(format, np.uint8), math.prod(shape), offset)
            yield Tensor(name, shape, format, flat.reshape(shape).view, data)


def join_mxfp4(blocks: Tensor, scales: Tensor) -> Tensor:
    """A matrix from MXFP4 levels, [output][group][16 bytes], and scales, [output][group]."""
    if blocks.shape != (*scales.shape, MXFP4_GROUP // 2) or len(scales.shape) != 2:
        raise blocks.misshapen()
    num_outputs, num_groups = scales.shape

    def read() -> Array:
        joined = np.concatenate([scales.read()[..., None], blocks.read()], axis=-1)
        return joined.reshape(num_outputs, -1)

    # Here a byte holds two neighbours, where in ggml's blocks they are half a group apart.
    columns = np.arange(num_groups * MXFP4_GROUP).reshape(num_groups, -1, 2).swapaxes(1, 2).ravel()
    return Tensor(
        blocks.name, (num_outputs, len(columns)), Format.MXFP4, read, blocks.file, columns
    )
