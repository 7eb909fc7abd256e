"""Reads a GGUF file's header: its metadata, and where each tensor lies.

The `gguf` package's reader makes two numpy arrays for every token and merge, which takes many
seconds on a large vocabulary, and it trusts every count in the file. So the header is parsed here,
and the package gives the sizes of the tensor types.
"""

import functools
import math
import mmap
import re
import struct
from array import array
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import Any, overload

from ..errors import LoadError

MAGIC = b"GGUF"
VERSIONS = (2, 3)
# The format's value types, with `struct`'s letter for those that are numbers.
NUMBERS = dict(zip((0, 1, 2, 3, 4, 5, 6, 7, 10, 11, 12), "BbHhIif?Qqd", strict=True))
STRING, ARRAY = 8, 9
# Far above any real file's, and low enough that a false count is refused at once.
MAX_HEADER_BYTES, MAX_ENTRIES, MAX_ITEMS, MAX_DIMENSIONS = 1 << 28, 1 << 16, 1 << 22, 4
PART = re.compile(r"(?P<stem>.*)-(?P<number>\d{5})-of-\d{5}\.gguf")


@dataclass(frozen=True, slots=True)
class TensorInfo:
    path: Path
    offset: int
    """From the start of the file."""
    nbytes: int
    type: str
    """ggml's name, such as Q4_K. A type that is too new to have one has no size either."""
    shape: tuple[int, ...]
    """In numpy's order, which is the reverse of the file's."""


@dataclass(frozen=True, slots=True)
class Header:
    path: Path
    """The file, or the first part of a split model."""
    metadata: dict[str, Any]
    """Numbers, strings, lists of numbers, and `Strings`. Any key may hold any of them."""
    tensors: dict[str, TensorInfo]
    """Those of every part. Each lies within its file."""

    @property
    def architecture(self) -> str:
        return str(self.metadata.get("general.architecture", ""))

    @property
    def files(self) -> list[Path]:
        return sorted({self.path, *(info.path for info in self.tensors.values())})

    @property
    def is_model(self) -> bool:
        """Older projectors have no `general.type`, but all of them have the architecture clip."""
        return self.metadata.get("general.type", "model") == "model" and self.architecture != "clip"


class Strings(Sequence[str]):
    """An array of strings, decoded on demand, as most readers of a header need no vocabulary."""

    def __init__(self, data: bytes, bounds: Sequence[int]) -> None:
        self._data, self._bounds = data, bounds

    def __len__(self) -> int:
        return len(self._bounds) - 1

    def __iter__(self) -> Iterator[str]:
        data = self._data
        return (data[a + 8 : b].decode(errors="replace") for a, b in pairwise(self._bounds))

    @overload
    def __getitem__(self, index: int) -> str: ...
    @overload
    def __getitem__(self, index: slice) -> list[str]: ...
    def __getitem__(self, index: int | slice) -> str | list[str]:
        if isinstance(index, slice):
            return list(self)[index]
        n = range(len(self))[index]
        return self._data[self._bounds[n] + 8 : self._bounds[n + 1]].decode(errors="replace")


def is_gguf(path: str | Path) -> bool:
    """By its first bytes, since some GGUF files end in `.bin`."""
    if not Path(path).is_file():
        return False
    try:
        with open(path, "rb") as file:
            return file.read(len(MAGIC)) == MAGIC
    except OSError as error:
        raise LoadError(f"{path} cannot be read: {error.strerror}") from None


def read_header(path: str | Path) -> Header:
    """The header of a model, given its file or any of its parts. Do not change what it returns."""
    path = Path(path)
    if named := PART.fullmatch(path.name):
        first = path.with_name(f"{named['stem']}-00001{path.name[named.end('number') :]}")
        path = first if first.exists() else path
    header = _read_file(path)
    count = header.metadata.get("split.count", 1)
    return header if count in (0, 1) else _join_parts(header, count)


def _join_parts(first: Header, count: object) -> Header:
    named = PART.fullmatch(first.path.name)
    if not (named and isinstance(count, int)):
        raise LoadError(
            f"{first.path} is one of {count} parts; keep the parts in one folder under their own "
            "names, which end like -00001-of-00003.gguf"
        )
    tensors: dict[str, TensorInfo] = {}
    total = first.metadata.get("split.tensors.count")
    for n in range(count):
        path = first.path.with_name(f"{named['stem']}-{n + 1:05}-of-{count:05}.gguf")
        if not path.exists():
            raise LoadError(f"{path} is missing; download all {count} parts of the model")
        part = _read_file(path) if n else first
        if (part.metadata.get("split.no"), part.metadata.get("split.tensors.count")) != (n, total):
            raise LoadError(f"{path} is not part {n + 1} of this model; download it again")
        tensors |= part.tensors
    if len(tensors) != total:
        raise LoadError(
            f"{first.path} and its other parts hold {len(tensors)} tensors, not {total}; "
            "download them again"
        )
    return Header(first.path, first.metadata, tensors)


def _read_file(path: Path) -> Header:
    if not is_gguf(path):
        problem = "is not a GGUF file" if path.exists() else "does not exist"
        raise LoadError(f"{path} {problem}; download it again")
    stat = path.stat()
    return _read_revision(path, (stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns))


@functools.lru_cache(maxsize=4)
def _read_revision(path: Path, _revision: object) -> Header:
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
        return _Parser(path, data).read()


class _Parser:
    def __init__(self, path: Path, data: mmap.mmap) -> None:
        self.path, self.data, self.position = path, data, len(MAGIC)

    def read(self) -> Header:
        if (version := self.number("I")) not in VERSIONS:
            kind = f"of GGUF version {version}" if version & 0xFFFF else "for big-endian machines"
            raise LoadError(f"{self.path} is a file {kind}; get a current one for this machine")
        num_tensors, num_keys = self.count(MAX_ENTRIES, "tensors"), self.count(MAX_ENTRIES, "keys")
        metadata = {self.string(): self.value(self.number("I")) for _ in range(num_keys)}
        entries = {self.string(): self.tensor_entry() for _ in range(num_tensors)}
        if (len(metadata), len(entries)) != (num_keys, num_tensors):
            raise self.damaged("a key or a tensor occurs twice")
        alignment = metadata.get("general.alignment", 32)
        if not (isinstance(alignment, int) and alignment > 0 and alignment.bit_count() == 1):
            raise self.damaged("its alignment is not a power of two")
        return Header(self.path, metadata, self.place(entries, alignment))

    def place(
        self, entries: dict[str, tuple[tuple[int, ...], int, int]], alignment: int
    ) -> dict[str, TensorInfo]:
        """Tensors lie end to end, so a false size shows in the next one's offset."""
        import gguf  # It takes 0.1 s, which other kinds of model need not pay.

        types = {kind.value: (kind.name, *size) for kind, size in gguf.GGML_QUANT_SIZES.items()}
        start = self.position + -self.position % alignment
        tensors: dict[str, TensorInfo] = {}
        end, is_sized = 0, True
        for name, (shape, kind, offset) in entries.items():
            type_name, block, block_bytes = types.get(kind, (f"type {kind}", 1, 0))
            if 0 in shape or shape[-1] % block:
                raise self.damaged(f"a {type_name} tensor cannot have {name!r}'s shape, {shape}")
            if is_sized and offset != end + -end % alignment:
                raise self.damaged(f"the tensor {name!r} does not start where the last one ends")
            nbytes = math.prod(shape) // block * block_bytes
            tensors[name] = TensorInfo(self.path, start + offset, nbytes, type_name, shape)
            end, is_sized = offset + nbytes, nbytes > 0
        self.require(max((info.offset + info.nbytes for info in tensors.values()), default=0))
        return tensors

    def tensor_entry(self) -> tuple[tuple[int, ...], int, int]:
        """Its shape, type and offset."""
        if not 1 <= (rank := self.number("I")) <= MAX_DIMENSIONS:
            raise self.damaged(f"a tensor has {rank} dimensions")
        return tuple(reversed(self.numbers("Q", rank))), self.number("I"), self.number("Q")

    def value(self, kind: int) -> Any:
        if kind in NUMBERS:
            return self.number(NUMBERS[kind])
        if kind == STRING:
            return self.string()
        if kind == ARRAY and ((kind := self.number("I")) in NUMBERS or kind == STRING):
            count = self.count(MAX_ITEMS, "items in an array")
            return self.strings(count) if kind == STRING else self.numbers(NUMBERS[kind], count)
        raise self.damaged(f"a value has the unknown type {kind}")

    def strings(self, count: int) -> Strings:
        data, start, size = self.data, self.position, 0
        bounds, read_length = array("I", [0]), struct.Struct("<Q").unpack_from
        try:
            for _ in range(count):
                size += 8 + read_length(data, start + size)[0]
                bounds.append(size)
        except (struct.error, OverflowError):
            size += 8  # Past the end of the file, which `take` reports.
        return Strings(self.take(size), bounds)

    def string(self) -> str:
        return self.take(self.number("Q")).decode(errors="replace")

    def count(self, limit: int, what: str) -> int:
        if (count := self.number("Q")) > limit:
            raise self.damaged(f"it claims {count} {what}")
        return count

    def number(self, letter: str) -> Any:
        return self.numbers(letter, 1)[0]

    def numbers(self, letter: str, count: int) -> list[Any]:
        layout = f"<{count}{letter}"
        return list(struct.unpack(layout, self.take(struct.calcsize(layout))))

    def take(self, size: int) -> bytes:
        start, self.position = self.position, self.position + size
        if self.position > MAX_HEADER_BYTES:
            raise self.damaged(f"its header claims more than {MAX_HEADER_BYTES >> 20} MiB")
        self.require(self.position)
        return self.data[start : self.position]

    def require(self, size: int) -> None:
        if size > len(self.data):
            raise LoadError(
                f"{self.path} is cut short: it has {len(self.data):,} bytes, and needs at least "
                f"{size:,}; download it again"
            )

    def damaged(self, problem: str) -> LoadError:
        return LoadError(f"{self.path} is damaged: {problem}; download it again")
