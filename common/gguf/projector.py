"""Describes the towers in an `mmproj` file, in transformers' terms.

The few numbers that no key holds are those that llama.cpp assumes.
"""

from collections.abc import Callable
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from ..errors import LoadError, NotServed
from ..json_types import is_list
from . import projector_names as tables
from .config import TENSOR_TYPES
from .header import Header
from .metadata import Metadata

Config = dict[str, Any]
GEMMA4_CAUSAL_WIDTHS = (1536, 2560)
"""The two smallest Gemma 4 models read an image's tokens in order."""


class Projector(Struct, frozen=True, kw_only=True):
    path: str = ""
    config: Config
    """The config.json of the whole model, but for its tokens' ids."""
    image_processor: Config
    """The settings of transformers' image processor."""
    placeholders: dict[str, str]
    """What stands for an item in a prompt, by the modalities that it takes."""
    names: dict[str, str]
    """transformers' name for each tensor of the file."""


def read_projector(header: Header, text_config: Config) -> Projector:
    """Raises `NotServed` for anything in the header that the result would not account for."""
    keys = header.metadata
    if header.architecture != "clip":
        raise LoadError(f"mmproj is {header.path}, which is no projector; name the mmproj file")
    hears = (
        keys.get("clip.has_audio_encoder") and keys.get("clip.audio.projector_type") != "gemma4a"
    )
    if hears or not keys.get("clip.has_vision_encoder"):
        raise NotServed("Enginebay does not serve projectors for audio, except Gemma 4's")
    kind = keys.get("clip.projector_type") or keys.get("clip.vision.projector_type")
    if not isinstance(kind, str) or kind not in FAMILIES:
        raise NotServed(f"Enginebay does not serve projectors of the type {kind!r:.80}")
    m, (describe, text_types) = Metadata(header, "clip.vision"), FAMILIES[kind]
    if (width := m.count("projection_dim")) != text_config["hidden_size"]:
        raise LoadError(
            f"{header.path} is the projector of a model {width} wide, and this one is "
            f"{text_config['hidden_size']} wide; use the mmproj that was published with the model"
        )
    if text_config["model_type"] not in text_types:
        raise NotServed(
            f"Enginebay does not serve a {kind} projector on a {text_config['model_type']} model"
        )
    if not keys.get("clip.use_gelu"):
        raise NotServed(f"Enginebay does not serve a {kind} projector with this activation")
    m.ignore("projector_type")
    projector = describe(m, text_config)
    _refuse_unread(m)
    return replace(projector, path=str(header.path), names=_name_tensors(m, projector.names))


def _refuse_unread(m: Metadata) -> None:
    if m.unread:
        raise NotServed(f"Enginebay does not serve projectors with the key {min(m.unread)!r:.80}")


def _name_tensors(m: Metadata, table: tables.Names) -> dict[str, str]:
    known = {k.format(n): v.format(n) for k, v in table.items() for n in range(m.num_layers)}
    names: dict[str, str] = {}
    for name, info in m.header.tensors.items():
        stem, _, ending = name.rpartition(".")
        if info.type not in TENSOR_TYPES:
            raise NotServed(f"Enginebay does not serve projectors with {info.type} tensors")
        if name in known:
            names[name] = known[name]
        elif stem in known and ending in ("weight", "bias"):
            names[name] = f"{known[stem]}.{ending}"
        elif known.get(stem, "").endswith(".linear") and ending in tables.BOUNDS:
            names[name] = known[stem].removesuffix("linear") + ending
        else:
            raise NotServed(f"Enginebay does not serve projectors with the tensor {name!r:.80}")
    if missing := [each for each in known if not {each, f"{each}.weight"} & names.keys()]:
        raise m.damaged(f"it lacks the tensor {missing[0]}")
    return names


def _pixels(m: Metadata) -> Config:
    """How pixels are normalized, which every family's header says."""
    settings = {key: m.get(key) for key in ("image_mean", "image_std")}
    for key, values in settings.items():
        m.require(is_list(values) and len(values) == 3, key)
    return settings


def _tower(m: Metadata) -> Config:
    return {
        "hidden_size": m.count("embedding_length"),
        "intermediate_size": m.count("feed_forward_length"),
        "num_hidden_layers": m.num_layers,
        "num_attention_heads": m.count("attention.head_count"),
        "patch_size": m.count("patch_size"),
    }


def _siglip(m: Metadata, names: tables.Names, scale: int) -> tuple[Config, tables.Names, int]:
    """The tower's config, its names, and by how much each side of its output is reduced."""
    tower = _tower(m) | {"image_size": m.count("image_size"), "hidden_act": "gelu_pytorch_tanh"}
    tower["layer_norm_eps"] = m.number("attention.layer_norm_epsilon")
    if m.rows("v.blk.0.ffn_down.weight") != tower["hidden_size"]:
        names = tables.with_swapped_mlp(names)
    # Some files give the language model's size here, and llama.cpp goes by the tensors.
    tower["intermediate_size"] = max(m.rows(f"v.blk.0.ffn_{way}.weight") for way in ("up", "down"))
    return tower, names, m.count("projector.scale_factor", scale)


def _idefics3(m: Metadata, text: Config) -> Projector:
    tower, names, scale = _siglip(m, tables.IDEFICS3, 1)
    tile = tower["image_size"]
    sizes = {"max_image_size": tile, "size": m.count("preproc_image_size", tile)}
    return Projector(
        config={"model_type": "idefics3", "text_config": text, "vision_config": tower}
        | {"scale_factor": scale},
        image_processor=_pixels(m) | {key: {"longest_edge": size} for key, size in sizes.items()},
        placeholders={"image": "<image>"},
        names=names,
    )


def _gemma3(m: Metadata, text: Config) -> Projector:
    tower, names, scale = _siglip(m, tables.GEMMA3, 4)
    side = tower["image_size"]
    return Projector(
        config={"model_type": "gemma3", "text_config": text}
        | {"vision_config": tower | {"vision_use_head": False}}
        | {"mm_tokens_per_image": (side // tower["patch_size"] // scale) ** 2},
        image_processor=_pixels(m) | {"size": {"height": side, "width": side}},
        placeholders={"image": "<start_of_image>"},
        names=names,
    )


def _gemma4(m: Metadata, text: Config) -> Projector:
    m.ignore("image_size")
    tower, is_standardized = _tower(m), m.has("v.std_bias")
    table = m.header.tensors.get("v.position_embd.weight")
    tower |= {
        "num_key_value_heads": tower["num_attention_heads"],
        "head_dim": m.rows("v.blk.0.attn_q_norm.weight"),
        "rms_norm_eps": m.number("attention.layer_norm_epsilon"),
        "pooling_kernel_size": m.count("projector.scale_factor", 3),
        "position_embedding_size": table and table.shape[-2:][0],
        "standardize": is_standardized,
        "use_clipped_linears": m.has("v.blk.0.attn_q.input_max"),
    }
    if text["hidden_size"] not in GEMMA4_CAUSAL_WIDTHS:
        text = text | {"use_bidirectional_attention": "vision"}
    projector = Projector(
        config={"model_type": "gemma4", "text_config": text, "vision_config": tower},
        image_processor=_pixels(m) | {k: tower[k] for k in ("patch_size", "pooling_kernel_size")},
        placeholders={"image": "<|image|>"},
        names=tables.GEMMA4 | (tables.GEMMA4_STANDARDIZED if is_standardized else {}),
    )
    if not m.header.metadata.get("clip.has_audio_encoder"):
        return projector
    audio = _gemma4_audio(Metadata(m.header, "clip.audio"))
    return replace(
        projector,
        config=projector.config | {"audio_config": audio},
        placeholders=projector.placeholders | {"audio": "<|audio|>"},
        names=projector.names | tables.gemma4_audio(audio["num_hidden_layers"]),
    )


def _gemma4_audio(m: Metadata) -> Config:
    # Some files have a wrong epsilon, which llama.cpp ignores too.
    m.ignore(
        "projector_type", "projection_dim", "feed_forward_length", "attention.layer_norm_epsilon"
    )
    m.require(m.count("num_mel_bins") == 128, "num_mel_bins")
    tower = {
        "hidden_size": m.count("embedding_length"),
        "num_hidden_layers": m.num_layers,
        "num_attention_heads": m.count("attention.head_count"),
        "subsampling_conv_channels": [m.rows(f"a.conv1d.{n}.weight") for n in range(2)],
        "output_proj_dims": m.rows("a.pre_encode.out.weight"),
        "use_clipped_linears": m.has("a.blk.0.attn_q.input_max"),
    }
    _refuse_unread(m)
    return tower


def _qwen3_vl(m: Metadata, text: Config) -> Projector:
    m.ignore("image_size", "attention.layer_norm_epsilon")
    tower, merge = _tower(m), m.count("spatial_merge_size", 2)
    layers = [n for n, is_read in enumerate(m.per_layer("is_deepstack_layers", 0)) if is_read]
    tower |= {
        "depth": tower.pop("num_hidden_layers"),
        "num_heads": tower.pop("num_attention_heads"),
        "spatial_merge_size": merge,
        "out_hidden_size": text["hidden_size"],
        "num_position_embeddings": m.rows("v.position_embd.weight"),
        "deepstack_visual_indexes": layers,
    }
    per_token = (merge * tower["patch_size"]) ** 2
    size = {
        "shortest_edge": m.count("image_min_pixels", 8 * per_token),
        "longest_edge": m.count("image_max_pixels", 4096 * per_token),
    }
    model_type = text["model_type"].removesuffix("_text")
    return Projector(
        config={"model_type": model_type, "text_config": text, "vision_config": tower},
        image_processor=_pixels(m)
        | {"patch_size": tower["patch_size"], "merge_size": merge, "size": size},
        placeholders={"image": "<|vision_start|><|image_pad|><|vision_end|>"},
        names=tables.QWEN3_VL | tables.deepstack(layers),
    )


FAMILIES: dict[str, tuple[Callable[[Metadata, Config], Projector], tuple[str, ...]]] = {
    "gemma3": (_gemma3, ("gemma3_text",)),
    "gemma4v": (_gemma4, ("gemma4_text",)),
    "idefics3": (_idefics3, ("llama",)),
    "qwen3vl_merger": (
        _qwen3_vl,
        ("qwen3_5_text", "qwen3_5_moe_text", "qwen3_vl_text", "qwen3_vl_moe_text"),
    ),
}
"""By the projector's type: what describes it, and the language models that it goes with."""
