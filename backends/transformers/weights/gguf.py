"""Maps a GGUF model's tensors as those of the checkpoint that it was converted from.

llama.cpp's converter joins, reorders and rescales some tensors. That is undone here, by moving
whole rows or by naming the order of the columns, so no quantized number changes.
"""

import mmap
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from ....common.gguf.config import list_weights
from ....common.gguf.header import TensorInfo, read_header
from ....common.gguf.metadata import LAYER
from ....common.gguf.tensor_names import (
    FUSED,
    NORMS_PLUS_ONE,
    PAIRED_FOR_ROPE,
    TILED_VALUE_HEADS,
    checkpoint_name,
)
from .tensor import FLOAT_DTYPES, Array, Format, Tensor, Unavailable

Config = dict[str, Any]
EXPERT_COUNTS = ("num_local_experts", "num_experts", "n_routed_experts")
MAY_HAVE_ONE_ROW = ("ffn_gate_inp_shexp.weight", "cls.output.weight", "token_types.weight")


def map_gguf(path: Path, config: Config) -> dict[str, Tensor]:
    """`config` is the one that the file's header gave."""
    header = read_header(path)
    weights, files = list_weights(header), {part: _map(part) for part in header.files}
    stored = (_view(name, info, files[info.path]) for name, info in weights.items())
    parts = (part for tensor in stored for part in _unfuse(tensor, config))
    used = (part for part in parts if not _is_left_over(part.name, config))
    return {each.name: each for each in (_rename(_restore(part, config), config) for part in used)}


def layer_config(config: Config, layer: int) -> Config:
    """With the layer's own head sizes, as Gemma 4 has them."""
    own = {int(key): value for key, value in config.get("per_layer_config", {}).items()}
    return config | own.get(layer, {})


def _map(path: Path) -> mmap.mmap:
    with path.open("rb") as file:
        return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)


def _view(name: str, info: TensorInfo, file: mmap.mmap) -> Tensor:
    format, shape = Format[info.type], info.shape
    if len(shape) == 1 and name.endswith(MAY_HAVE_ONE_ROW):
        shape = (1, *shape)  # ggml drops the first axis of a matrix with one row.
    data = np.frombuffer(file, np.uint8, info.nbytes, info.offset)
    stored = data.view(FLOAT_DTYPES.get(format, np.uint8)).reshape(*shape[:-1], -1)
    tensor = Tensor(name, shape, format, stored.view, file)
    return tensor if tensor.is_float or len(shape) > 1 else Tensor.of(name, tensor.floats())


def _kind(name: str) -> str:
    """attn_q, for blk.0.attn_q.weight."""
    return (layer[2] if (layer := LAYER.fullmatch(name)) else name).partition(".")[0]


def _layer(name: str) -> int:
    return int(name.split(".")[1])


def _unfuse(tensor: Tensor, config: Config) -> list[Tensor]:
    kind, rows = _kind(tensor.name), tensor.shape[0]
    if kind == "ffn_gate_up_exps":
        parts = [_half_of_each_expert(tensor, half) for half in (0, 1)]
    elif kind == "ssm_beta_alpha":
        parts = tensor.split([rows // 2] * 2)
    elif kind == "attn_qkv_gate":
        values = config["linear_num_value_heads"] * config["linear_value_head_dim"]
        parts = tensor.split([max(rows - values, 0), values])
    elif kind == "attn_qkv" and (size := _key_size(_layer(tensor.name), config)):
        parts = tensor.split([max(rows - 2 * size, 0), size, size])
    else:
        return [tensor]
    names = (tensor.name.replace(kind, part) for part in FUSED[kind])
    return [replace(part, name=name) for part, name in zip(parts, names, strict=True)]


def _half_of_each_expert(tensor: Tensor, half: int) -> Tensor:
    if len(tensor.shape) != 3 or tensor.shape[1] % 2:
        raise tensor.misshapen()
    num_experts, num_rows, num_columns = tensor.shape
    rows = slice(half * num_rows // 2, (half + 1) * num_rows // 2)
    shape = (num_experts, num_rows // 2, num_columns)
    return replace(tensor, shape=shape, read=lambda: tensor.read()[:, rows])


def _key_size(layer: int, config: Config) -> int:
    """The rows of keys in a layer's `attn_qkv`, or 0 in a recurrent layer, which keeps it whole."""
    is_recurrent = config.get("layer_types", [])[layer : layer + 1] == ["linear_attention"]
    if is_recurrent:
        return 0
    own = layer_config(config, layer)
    return own["num_key_value_heads"] * own["head_dim"] if "head_dim" in own else own["hidden_size"]


def _is_left_over(name: str, config: Config) -> bool:
    """Some Gemma 4 checkpoints have keys and values for the layers that use an earlier one's."""
    num_shared = config.get("num_kv_shared_layers")
    if not (num_shared and _kind(name) in ("attn_k", "attn_v", "attn_k_norm")):
        return False
    return _layer(name) >= config["num_hidden_layers"] - num_shared


def _restore(tensor: Tensor, config: Config) -> Tensor:
    name, kind, model_type = tensor.name, _kind(tensor.name), config["model_type"]
    if model_type in PAIRED_FOR_ROPE and kind in ("attn_q", "attn_k"):
        # transformers rotates the two halves of a head against each other, and ggml neighbours.
        heads = config["num_attention_heads" if kind == "attn_q" else "num_key_value_heads"]
        if tensor.shape[0] != heads * config["head_dim"]:
            raise tensor.misshapen()
        return tensor[_swap_axes((heads, config["head_dim"] // 2, 2), 1, 2)]
    if model_type in TILED_VALUE_HEADS:
        tensor = _group_value_heads(tensor, config)
    if model_type in NORMS_PLUS_ONE and name.endswith("norm.weight") and kind != "ssm_norm":
        return Tensor.of(name, tensor.floats() - 1)
    if kind == "ssm_a":
        with np.errstate(divide="ignore", invalid="ignore"):
            return Tensor.of(name, np.log(-tensor.floats().ravel()))
    if kind in ("ssm_d", "ssm_norm"):
        return Tensor.of(name, tensor.floats().ravel())
    if name.endswith(("ssm_conv1d.weight", "shortconv.conv.weight")):
        return Tensor.of(name, tensor.floats()[:, None])
    return tensor


def _group_value_heads(tensor: Tensor, config: Config) -> Tensor:
    """Value heads that share a key head are neighbours in a checkpoint, and take turns in GGUF."""
    kind, key_heads = _kind(tensor.name), config["linear_num_key_heads"]
    if kind in ("ssm_a", "ssm_dt", "ssm_alpha", "ssm_beta"):
        size = 1
    elif kind in ("attn_qkv", "attn_gate", "ssm_conv1d", "ssm_out"):
        size = config["linear_value_head_dim"]
    else:
        return tensor
    if (share := config["linear_num_value_heads"] // key_heads) == 1:
        return tensor
    # The values come last, after any queries and keys.
    length = tensor.shape[-1 if kind == "ssm_out" else 0]
    if (first := length - share * key_heads * size) < 0 or (first and kind == "ssm_out"):
        raise tensor.misshapen()
    if kind == "ssm_out":
        return replace(tensor, columns=_swap_axes((key_heads, share, size), 0, 1))
    return tensor[np.r_[:first, first + _swap_axes((share, key_heads, size), 0, 1)]]


def _swap_axes(shape: tuple[int, int, int], one: int, other: int) -> Array:
    """The order in which to take the items of an array of this shape, to swap two of its axes."""
    return np.arange(np.prod(shape)).reshape(shape).swapaxes(one, other).ravel()


def _rename(tensor: Tensor, config: Config) -> Tensor:
    if (name := checkpoint_name(tensor.name, config["model_type"])) is None:
        raise Unavailable(f"a {config['model_type']} model has no tensor {tensor.name}")
    if "_exps." in tensor.name and tensor.shape[0] not in map(config.get, EXPERT_COUNTS):
        raise tensor.misshapen()
    return replace(tensor, name=name)
