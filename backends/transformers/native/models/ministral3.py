"""Ministral 3: a Llama whose attention sharpens with the position."""

import numpy as np
from msgspec import Struct, field

from ...weights.module import Module
from ...weights.tensor import Array
from ..ops import Tokens, Value
from .llama import Llama


class Sharpening(Struct, frozen=True):
    beta: float = field(name="llama_4_scaling_beta")
    period: int = field(name="original_max_position_embeddings")


class Ministral3(Llama, frozen=True, kw_only=True):
    sharpening: Sharpening = field(name="rope_parameters")

    def project(self, x: Value, w: Module) -> tuple[Value, Value, Value]:
        def sharpness(tokens: Tokens) -> Array:
            periods = tokens.positions // self.sharpening.period
            return 1 + self.sharpening.beta * np.log1p(periods)[:, None]

        q, k, v = super().project(x, w)
        return q * x.graph.input("sharpness", 1, sharpness), k, v
