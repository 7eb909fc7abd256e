"""The structs and functions of src/kernels.h, for ctypes. That file explains their fields."""

from ctypes import CDLL, POINTER, Structure, c_bool, c_float, c_int, c_int32, c_size_t, c_void_p
from enum import IntEnum
from typing import Any

PAGE = 16


class Format(IntEnum):
    F32 = 0
    F16 = 1
    BF16 = 2
    BF16_DOT = 3
    INT8 = 4
    INT4 = 5


class Activation(IntEnum):
    SILU = 0
    GELU_TANH = 1


def _fields(kind: Any, names: str) -> list[tuple[str, Any]]:
    return [(name, kind) for name in names.split()]


class Matrix(Structure):
    _fields_ = (
        *_fields(c_void_p, "weights bias input_scale energy"),
        *_fields(c_int32, "num_outputs num_inputs format"),
    )


class Norm(Structure):
    _fields_ = _fields(c_void_p, "weight bias")


class Layer(Structure):
    _fields_ = (
        *_fields(Norm, "attention_norm q_norm k_norm attention_output_norm"),
        *_fields(Norm, "mlp_norm mlp_output_norm"),
        *(("qkv", Matrix * 3), ("output", Matrix), ("gate_up", Matrix * 2), ("down", Matrix)),
        *_fields(c_void_p, "keys values"),
        *_fields(c_int32, "window rope"),
    )


class Model(Structure):
    _fields_ = (
        *(("layers", POINTER(Layer)), ("final_norm", Norm), ("head", Matrix)),
        *_fields(c_int32, "num_layers num_heads num_kv_heads head_dim rotary_dim activation"),
        *_fields(c_int32, "kv_format num_pages block_size"),
        *_fields(c_float, "norm_eps attention_scale attention_softcap residual_scale"),
        *_fields(c_float, "logit_scale logit_softcap"),
        ("num_window_pages", c_int32),
    )


class Batch(Structure):
    _fields_ = (
        *_fields(c_void_p, "hidden rotations spans blocks output_rows states logits"),
        *_fields(c_int32, "num_rows num_spans num_outputs"),
        ("window_blocks", c_void_p),
    )


FUNCTIONS: dict[str, tuple[Any, list[Any]]] = {
    "is_supported": (c_bool, []),
    "pool_create": (c_void_p, [c_int, c_void_p]),
    "pool_destroy": (None, [c_void_p]),
    "step": (c_bool, [c_void_p, POINTER(Model), POINTER(Batch)]),
    "linear": (c_bool, [c_void_p, POINTER(Matrix), c_void_p, c_int, c_void_p]),
    "quantize": (None, [c_void_p, POINTER(Matrix), POINTER(Matrix)]),
    "quantized_size": (c_size_t, [POINTER(Matrix)]),
}


def open_library(path: str) -> CDLL:
    """ctypes releases the GIL for the length of each call."""
    library = CDLL(path)
    for name, (result, arguments) in FUNCTIONS.items():
        function = getattr(library, name)
        function.restype, function.argtypes = result, arguments
    return library
