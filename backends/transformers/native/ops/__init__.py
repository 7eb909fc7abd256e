"""The vocabulary in which a model is written. Each function adds ops to a `Graph`.

Every size is checked here, since the kernels trust them. csrc/interface.h defines each kind of op.
"""

from .graph import Graph, Span, Tokens, Value
from .matmul import Routing, combine, group, linear, linear_by_slot, linears, route
from .rows import activate, clamp, concatenate, gather, look_up, norm, softcap, softmax, tanh
from .sequence import Cache, Rope, attend, both_ways, convolve, rotate, scan, write_cache

__all__ = [
    "Cache",
    "Graph",
    "Rope",
    "Routing",
    "Span",
    "Tokens",
    "Value",
    "activate",
    "attend",
    "both_ways",
    "clamp",
    "combine",
    "concatenate",
    "convolve",
    "gather",
    "group",
    "linear",
    "linear_by_slot",
    "linears",
    "look_up",
    "norm",
    "rotate",
    "route",
    "scan",
    "softcap",
    "softmax",
    "tanh",
    "write_cache",
]
