"""A model as a list of ops, and the tokens that it runs on."""

from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import accumulate
from typing import Any

import numpy as np

from ...weights.store import Store
from ...weights.tensor import Array, Unavailable


@dataclass(slots=True)  # A frozen one is slow to make, and each step makes many.
class Span:
    """Adjacent tokens of one sequence, of which the last `num_outputs` are read."""

    token_ids: Sequence[int]
    position: int
    num_outputs: int
    blocks: Sequence[int]
    window_blocks: Sequence[int] = ()
    """For the layers that have a window, if they do not use `blocks` too."""
    state: int | None = None
    """The slot of recurrent state that it continues from."""
    next_state: int | None = None
    is_long: bool = False
    embeddings: Array | None = None
    """What stands in for the embeddings of its first tokens."""
    media: tuple[Sequence[int], Array] | None = None
    """Which of its tokens stand for media, and their encoding: [depth][token][hidden size]."""
    rope_positions: Sequence[Sequence[int]] = ()
    """For M-RoPE, each token's place in time, height and width, if that is not its position."""
    both_ways: Mapping[str, Sequence[range]] = field(default_factory=dict)
    """By layer type, the runs of positions that see each other, as an image's may."""
    segment_ids: Sequence[int] | None = None
    """For an encoder, which text of a pair each token belongs to."""
    num_unread: int = 0
    """How many tokens follow those that are read, if these are not the last."""
    adapter: str | None = None


class Tokens:
    """A step's spans, laid end to end: a row for each token."""

    def __init__(self, spans: Sequence[Span]) -> None:
        self.spans = spans
        self.first_rows = list(accumulate((len(span.token_ids) for span in spans), initial=0))
        self.ids = np.array([token for span in spans for token in span.token_ids])
        self.positions = np.array(
            [span.position + index for span in spans for index in range(len(span.token_ids))]
        )

    def media(self) -> Iterator[tuple[Array, Array]]:
        """For each span with media, the rows that hold them and their encoding."""
        for span, first in zip(self.spans, self.first_rows, strict=False):
            if span.media:
                yield np.add(span.media[0], first), span.media[1]

    def segment_ids(self) -> Array:
        return np.concatenate([s.segment_ids or [0] * len(s.token_ids) for s in self.spans])

    def by_row(self, values: Sequence[Any]) -> Array:
        """Each span's value, for each of its rows."""
        return np.array(values).repeat([len(span.token_ids) for span in self.spans], axis=0)


@dataclass(frozen=True, slots=True, eq=False)
class Buffer:
    """`width` float32s for each row or, if it is a constant, the same for all rows."""

    width: int
    constant: Array | None = None


@dataclass(frozen=True, slots=True, eq=False)
class Value:
    """Some columns of a buffer."""

    graph: "Graph"
    buffer: Buffer
    column: int
    width: int

    def __add__(self, other: "Value | Array | float") -> "Value":
        return self._elementwise("ADD", other)

    def __mul__(self, other: "Value | Array | float") -> "Value":
        is_one = isinstance(other, int | float) and other == 1
        return self if is_one else self._elementwise("MULTIPLY", other)

    def split(self, widths: Sequence[int]) -> list["Value"]:
        require(sum(widths) == self.width and min(widths) > 0, "split", self.width, *widths)
        pairs = zip(accumulate(widths, initial=self.column), widths, strict=False)
        return [replace(self, column=column, width=width) for column, width in pairs]

    def chunks(self, count: int) -> list["Value"]:
        return self.split([divide(self.width, count)] * count)

    def _elementwise(self, kind: str, other: "Value | Array | float") -> "Value":
        y = other if isinstance(other, Value) else self.graph.constant(other)
        require(y.width in (1, self.width), kind.lower(), self.width, y.width)
        return self.graph.add(kind, self.width, self, y)


@dataclass(frozen=True, slots=True)
class Op:
    kind: str
    output: Value | None
    inputs: tuple[Value | None, ...]
    fields: dict[str, Any] = field(default_factory=dict)


class Graph:
    def __init__(self, store: Store, library: Any, *, measures_energy: bool = False) -> None:
        """`library` is the kernels', which knows the sizes of their own layouts."""
        self.store = store
        self.library = library
        self.ops: list[Op] = []
        self.inputs: dict[Hashable, tuple[Value, Callable[[Tokens], Array]]] = {}
        self.outputs: dict[str, tuple[Value, int]] = {}
        """By name, a value and how many of the ops it takes."""
        self.takes_embeddings = True
        """False if the model also looks up each token's id elsewhere."""
        self.num_adapted = Counter[str]()
        """How many of each module's outputs its LoRA adapters have reached."""
        self.energies: dict[str, Array] | None = {} if measures_energy else None
        """For calibration: what `Store.calibrate` gives, once the graph has run."""

    def input(self, key: Hashable, width: int, compute: Callable[[Tokens], Array]) -> Value:
        """Rows that numpy computes for each step. Those who ask by the same key share them."""
        return self.inputs.setdefault(key, (self.buffer(width), compute))[0]

    def output(self, name: str, value: Value) -> None:
        self.outputs[name] = value, len(self.ops)

    def constant(self, numbers: Array | float, dtype: type = np.float32) -> Value:
        flat = np.array(numbers, dtype).ravel()
        require(len(flat) > 0, "constant", 0)
        return Value(self, Buffer(len(flat), flat), 0, len(flat))

    def buffer(self, width: int) -> Value:
        require(width > 0, "buffer", width)
        return Value(self, Buffer(width), 0, width)

    def add(self, kind: str, width: int, *inputs: Value | None, **fields: Any) -> Value:
        self.ops.append(Op(kind, output := self.buffer(width), inputs, fields))
        return output


def require(holds: bool, op: str, *sizes: int) -> None:
    if not holds:
        raise Unavailable(f"its config and tensors disagree: {op} cannot take the sizes {sizes}")


def divide(size: int, count: int) -> int:
    require(0 < count <= size and size % count == 0, "dividing", size, count)
    return size // count
