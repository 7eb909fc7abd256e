"""What transformers calls each tensor of a projector, by the projector's type.

A name here lacks its ending, such as `.weight`, unless transformers' name has none. `{}` stands for
a layer's number.
"""

Names = dict[str, str]
BOUNDS = ("input_min", "input_max", "output_min", "output_max")
"""Gemma 4 clips around a layer named `X.linear`, and keeps these in `X`."""


def _siglip(tower: str) -> Names:
    layer = {
        **{f"attn_{kind}": f"self_attn.{kind}_proj" for kind in ("q", "k", "v", "out")},
        **{"ln1": "layer_norm1", "ln2": "layer_norm2", "ffn_up": "mlp.fc1", "ffn_down": "mlp.fc2"},
    }
    return _layers(f"{tower}.encoder.layers", layer) | {
        "v.patch_embd": f"{tower}.embeddings.patch_embedding",
        "v.position_embd": f"{tower}.embeddings.position_embedding",
        "v.post_ln": f"{tower}.post_layernorm",
    }


def _layers(path: str, layer: Names) -> Names:
    return {f"v.blk.{{}}.{stored}": f"{path}.{{}}.{name}" for stored, name in layer.items()}


IDEFICS3 = _siglip("vision_model") | {"mm.model.fc": "connector.modality_projection.proj"}
GEMMA3 = _siglip("vision_tower") | {
    "mm.input_projection.weight": "multi_modal_projector.mm_input_projection_weight",
    "mm.soft_emb_norm": "multi_modal_projector.mm_soft_emb_norm",
}
GEMMA4 = _layers(
    "vision_tower.encoder.layers",
    {
        **{f"attn_{kind}": f"self_attn.{kind}_proj.linear" for kind in "qkv"},
        **{f"attn_{kind}_norm": f"self_attn.{kind}_norm" for kind in "qk"},
        **{f"ffn_{kind}": f"mlp.{kind}_proj.linear" for kind in ("gate", "up", "down")},
        "attn_out": "self_attn.o_proj.linear",
        "ln1": "input_layernorm",
        "attn_post_norm": "post_attention_layernorm",
        "ln2": "pre_feedforward_layernorm",
        "ffn_post_norm": "post_feedforward_layernorm",
    },
) | {
    "v.patch_embd": "vision_tower.patch_embedder.input_proj",
    "v.position_embd.weight": "vision_tower.patch_embedder.position_embedding_table",
    "mm.input_projection": "embed_vision.embedding_projection",
}
GEMMA4_STANDARDIZED = {f"v.std_{part}": f"vision_tower.std_{part}" for part in ("bias", "scale")}
QWEN3_VL = _layers(
    "visual.blocks",
    {
        **{"attn_qkv": "attn.qkv", "attn_out": "attn.proj", "ln1": "norm1", "ln2": "norm2"},
        **{"ffn_up": "mlp.linear_fc1", "ffn_down": "mlp.linear_fc2"},
    },
) | {
    "v.patch_embd": "visual.patch_embed.proj",
    # The patch embedding is stored as one kernel for each of two frames.
    "v.patch_embd.weight.1": "visual.patch_embed.proj.weight",
    "v.position_embd": "visual.pos_embed",
    "v.post_ln": "visual.merger.norm",
    "mm.0": "visual.merger.linear_fc1",
    "mm.2": "visual.merger.linear_fc2",
}


def gemma4_audio(num_layers: int) -> Names:
    layer = {
        **{f"attn_{kind}": f"self_attn.{kind}_proj.linear" for kind in "qkv"},
        "attn_out": "self_attn.post.linear",
        "attn_k_rel": "self_attn.relative_k_proj",
        "per_dim_scale.weight": "self_attn.per_dim_scale",
        **{f"attn_{when}_norm": f"norm_{when}_attn" for when in ("pre", "post")},
        "conv_norm": "lconv1d.pre_layer_norm",
        "conv_pw1": "lconv1d.linear_start.linear",
        "conv_dw": "lconv1d.depthwise_conv1d",
        "norm_conv": "lconv1d.conv_norm",
        "conv_pw2": "lconv1d.linear_end.linear",
        "ln2": "norm_out",
    }
    mlp = {"up": "ffw_layer_1.linear", "down": "ffw_layer_2.linear"}
    mlp |= {"norm": "pre_layer_norm", "post_norm": "post_layer_norm"}
    for ending, module in (("", "feed_forward1"), ("_1", "feed_forward2")):
        layer |= {f"ffn_{stored}{ending}": f"{module}.{name}" for stored, name in mlp.items()}
    front = "audio_tower.subsample_conv_projection"
    return {
        **{
            f"a.blk.{n}.{stored}": f"audio_tower.layers.{n}.{name}"
            for n in range(num_layers)
            for stored, name in layer.items()
        },
        **{f"a.conv1d.{n}": f"{front}.layer{n}.conv" for n in range(2)},
        **{f"a.conv1d.{n}.norm": f"{front}.layer{n}.norm" for n in range(2)},
        "a.input_projection": f"{front}.input_proj_linear",
        "a.pre_encode.out": "audio_tower.output_proj",
        "mm.a.input_projection": "embed_audio.embedding_projection",
    }


def deepstack(layers: list[int]) -> Names:
    """Qwen3-VL's further mergers are stored under the numbers of the layers that they read."""
    parts = {"norm": "norm", "fc1": "linear_fc1", "fc2": "linear_fc2"}
    return {
        f"v.deepstack.{layer}.{stored}": f"visual.deepstack_merger_list.{index}.{name}"
        for index, layer in enumerate(layers)
        for stored, name in parts.items()
    }


def with_swapped_mlp(names: Names) -> Names:
    """For files from before llama.cpp's converter had these two names the right way round."""
    up, down = "v.blk.{}.ffn_up", "v.blk.{}.ffn_down"
    return names | {up: names[down], down: names[up]}
