"""Finds a checkpoint's tensors by the dotted names of torch's modules."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from itertools import accumulate, pairwise

from ...shared.lora import unwrapped
from .lora import Lora
from .tensor import Array, Tensor, Unavailable


@dataclass(frozen=True, slots=True, eq=False)
class Linear:
    weight: Tensor
    bias: Tensor | None = None
    lora: Lora | None = None

    def __getitem__(self, index: int | slice | Array) -> "Linear":
        return Linear(
            self.weight[index], self.bias and self.bias[index], self.lora and self.lora[index]
        )

    def split(self, sizes: list[int]) -> list["Linear"]:
        """The layers that are fused in this one."""
        if sum(sizes) != self.weight.shape[0] or (self.bias and self.bias.shape[0] != sum(sizes)):
            raise self.weight.misshapen()
        return [self[start:end] for start, end in pairwise(accumulate(sizes, initial=0))]

    def halves(self) -> list["Linear"]:
        return self.split([self.weight.shape[0] // 2] * 2)


@dataclass(frozen=True, slots=True)
class Module:
    """The tensors whose names begin with a prefix."""

    tensors: Mapping[str, Tensor]
    paths: frozenset[str]
    """The names of all the checkpoint's tensors, and of the modules around them."""
    unread: set[str]
    prefix: str = ""
    loras: Mapping[str, Lora] = field(default_factory=dict)

    @classmethod
    def of(cls, tensors: Mapping[str, Tensor]) -> "Module":
        paths = (path for name in tensors for path in accumulate(name.split("."), "{}.{}".format))
        return cls(tensors, frozenset(paths), set(tensors))

    def __contains__(self, name: str) -> bool:
        return self.prefix + name in self.paths

    def __getitem__(self, names: str | tuple[str, ...]) -> "Module":
        """A child. Of several names, which families differ in, the first that is there counts."""
        names = (names,) if isinstance(names, str) else names
        name = next((each for each in names if each in self), names[0])
        return replace(self, prefix=f"{self.prefix}{name}.")

    def parent_of(self, *names: str) -> "Module | None":
        """The outermost module of the whole checkpoint that has a child of one of these names."""
        found = [path for path in self.paths if path.rpartition(".")[2] in names]
        found = [path for path in found if f"{path}.weight" in self.tensors]
        if not found:
            return None
        path = min(found, key=len)
        return replace(self, prefix=path[: path.rfind(".") + 1])

    def tensor(self, name: str = "weight") -> Tensor:
        if (found := self.tensors.get(self.prefix + name)) is None:
            raise Unavailable(f"its checkpoint has no tensor {self.prefix}{name} that can be read")
        self.unread.discard(self.prefix + name)
        return found

    def floats(self, name: str = "weight") -> Array:
        return self.tensor(name).floats()

    def optional(self, name: str) -> Array | None:
        return self.floats(name) if name in self else None

    def linear(self) -> Linear:
        bias = self.tensor("bias") if "bias" in self else None
        return Linear(self.tensor(), bias, self.loras.get(unwrapped(self.prefix[:-1])))

    def linears(self, *names: str) -> list[Linear]:
        return [self[name].linear() for name in names]
