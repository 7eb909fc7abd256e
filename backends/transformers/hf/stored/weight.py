"""The weight of a linear layer or an embedding, which torch never holds in float32."""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.nn.functional import embedding, linear
from torch.utils._pytree import tree_map_only

from ...weights.tensor import Tensor
from .product import Product

VIEWS = {getattr(torch.Tensor, name).__get__ for name in ("data", "T", "mT", "H", "mH", "real")}
"""The attributes that give a tensor's numbers. The others only describe it, as these methods do."""
DESCRIBING = {"size", "dim", "numel", "__len__", "is_floating_point", "requires_grad_"}


def placeholder(shape: tuple[int, ...]) -> torch.Tensor:
    """It has the shape and the dtype of a weight, and takes no memory."""
    return torch.zeros(()).expand(shape)


class StoredWeight(nn.Parameter):
    """Answers `linear` and `embedding` from the store, so that layers keep their own code.

    A model that does anything else with its numbers gets a float32 copy, which then replaces it.
    """

    source: Tensor
    product: Product | None
    dense: torch.Tensor | None

    @classmethod
    def of(cls, source: Tensor) -> "StoredWeight":
        weight: Any = cls(placeholder(source.shape), requires_grad=False)
        weight.source, weight.product, weight.dense = source, None, None
        return weight

    @property
    def weight_bytes(self) -> int:
        if self.dense is not None:
            return self.dense.nbytes
        return self.product.weight_bytes if self.product else self.source.read().nbytes

    def widen(self) -> torch.Tensor:
        if self.dense is None:
            with torch.inference_mode(False):
                self.dense, self.product = torch.from_numpy(self.source.floats()), None
        return self.dense

    def __deepcopy__(self, memo: Any) -> nn.Parameter:
        return nn.Parameter(torch.from_numpy(self.source.floats()), requires_grad=False)

    @classmethod
    def __torch_function__(  # pyright: ignore[reportIncompatibleMethodOverride]
        cls, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if function is linear and isinstance(weight := args[1], cls) and weight.product:
            bias = args[2] if len(args) > 2 else kwargs.get("bias")
            output = weight.product.forward(args[0])
            return output if bias is None else output.add_(bias)
        if function is embedding and args[1].dense is None and kwargs.get("max_norm") is None:
            ids, table = args[0], args[1].source
            return torch.from_numpy(table[ids.ravel().numpy()].floats()).view(*ids.shape, -1)
        name = function.__name__
        is_flag = function == torch.Tensor.requires_grad.__set__  # pyright: ignore[reportAttributeAccessIssue]
        if is_flag or name in DESCRIBING or (name == "__get__" and function not in VIEWS):
            return torch._C._disabled_torch_function_impl(function, types, args, kwargs)
        if function is torch.Tensor.detach:  # As `state_dict` does with every weight.
            return args[0]
        args, kwargs = tree_map_only(cls, cls.widen, (args, kwargs))
        return function(*args, **kwargs)
