"""Describes a checkpoint from transformers' own model, and checks the compiled step against it.

It runs once for each checkpoint, as `python -m THIS_MODULE FOLDER VARIANT THREADS`, so that the
engine's process never pays for importing torch. It prints a `Blueprint`, or the reason for none.
"""

import random
import sys
from functools import partial
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
import torch
from accelerate import init_empty_weights
from safetensors.torch import load_file
from torch import Tensor, nn
from transformers import AutoConfig, AutoModelForCausalLM

from ..kernels.cpu.abi import PAGE, Activation, Format
from ..kernels.cpu.decoder import Blueprint, Decoder, Rope, Span
from ..kernels.cpu.library import Kernels, Unavailable
from .families import FAMILIES
from .weights import arrange_weights, map_tensors, weight_files

ACTIVATIONS = {
    **dict.fromkeys(("silu", "swish"), Activation.SILU),
    **dict.fromkeys(("gelu_pytorch_tanh", "gelu_new", "gelu_fast"), Activation.GELU_TANH),
}
ATTENTION_LAYERS = {"attention", "full_attention", "sliding_attention"}
NUM_TOKENS = 12
NUM_EMBEDDINGS = 2048
"""The trial prompt is drawn from the first ids, so that only their embeddings are widened."""
ROWS_AT_ONCE = 512
TOLERANCE = 1e-3


@torch.no_grad()
def examine(folder: Path, kernels: Kernels) -> Blueprint | str:
    """The blueprint, or why the step cannot run this checkpoint. Other failures raise."""
    config = AutoConfig.from_pretrained(folder, trust_remote_code=False)
    try:
        _check_config(config)
        with init_empty_weights():
            model = AutoModelForCausalLM.from_config(
                config, dtype=torch.float32, attn_implementation="eager"
            )
        blueprint = _describe(model.eval())
        weights = arrange_weights(map_tensors(folder), FAMILIES[config.model_type], blueprint)
        _fill(model, folder)
        cache = {"cache_format": Format.F32, "num_blocks": 1, "block_size": PAGE}
        _compare(Decoder(kernels, blueprint, weights, **cache), model)
    except Unavailable as reason:
        return str(reason)
    return blueprint


def _check_config(config: Any) -> None:
    if other := set(getattr(config, "layer_types", None) or ()) - ATTENTION_LAYERS:
        raise Unavailable(f"it has layers of type {', '.join(sorted(other))}")
    if getattr(config, "num_local_experts", 0):
        raise Unavailable("it is a mixture of experts")


def _describe(model: Any) -> Blueprint:
    config, base = model.config, model.model
    attentions = [layer.self_attn for layer in base.layers]
    activation = getattr(config, "hidden_activation", None) or config.hidden_act
    if activation not in ACTIVATIONS:
        raise Unavailable(f"its activation is {activation}")
    rope_types = [_rope_type(base, attention) for attention in attentions]
    kinds = sorted({kind for kind in rope_types if kind is not None})
    parameters = config.rope_parameters or {}
    is_longrope = parameters.get("rope_type") == "longrope"
    switch = parameters["original_max_position_embeddings"] if is_longrope else None
    return Blueprint(
        num_heads=config.num_attention_heads,
        num_kv_heads=config.num_key_value_heads,
        head_dim=attentions[0].head_dim,
        activation=ACTIVATIONS[activation],
        norm_eps=getattr(config, "rms_norm_eps", None) or config.layer_norm_eps,
        attention_scale=float(attentions[0].scaling),
        windows=tuple(_window(config, index) for index in range(len(attentions))),
        layer_ropes=tuple(-1 if kind is None else kinds.index(kind) for kind in rope_types),
        ropes=tuple(_rope(base.rotary_emb, kind, switch) for kind in kinds),
        rope_switch=switch,
        token_scale=float(getattr(base.embed_tokens, "embed_scale", 1)),
        input_scale=float(getattr(base, "embedding_multiplier", 1)),
        residual_scale=float(getattr(base.layers[0], "residual_multiplier", 1)),
        logit_scale=1 / getattr(config, "logits_scaling", 1),
        attention_softcap=_attention_softcap(config),
        logit_softcap=float(getattr(config, "final_logit_softcapping", None) or 0),
    )


def _attention_softcap(config: Any) -> float:
    # Gemma 3's config has the setting too, but its attention does not apply it.
    return float(config.attn_logit_softcapping or 0) if config.model_type == "gemma2" else 0.0


def _window(config: Any, index: int) -> int:
    """As the model's masks have it. A config may hold a window that its family never reads."""
    declared = {each.name for each in config.__dataclass_fields__.values()}
    if "layer_types" in declared and config.layer_types[index] != "sliding_attention":
        return 0
    return (config.sliding_window or 0) if "sliding_window" in declared else 0


def _rope_type(base: Any, attention: Any) -> str | None:
    """The layer's type if RoPE differs by type, "" if all layers share it, or None for no RoPE."""
    if base.rotary_emb is None or not getattr(attention, "use_rope", True):
        return None
    return attention.layer_type if isinstance(base.rotary_emb.rope_type, dict) else ""


def _rope(rotary: Any, layer_type: str, switch: int | None) -> Rope:
    """Dynamic RoPE changes only past the declared window, which no sequence reaches."""
    prefix, arguments = (f"{layer_type}_", [layer_type]) if layer_type else ("", [])
    frequencies: list[tuple[float, ...]] = []
    for position in (0, switch or 0):
        rotary(torch.zeros(1), torch.tensor([[position]]), *arguments)
        frequencies.append(tuple(getattr(rotary, f"{prefix}inv_freq").tolist()))
    return Rope(*frequencies, scale=float(getattr(rotary, f"{prefix}attention_scaling")))


def _fill(model: Any, folder: Path) -> None:
    """Give the model its weights. Matrices stay as they are stored, and are widened when used."""
    state = {name: each for path in weight_files(folder) for name, each in load_file(path).items()}
    if model.config.tie_word_embeddings:
        state.setdefault("lm_head.weight", state["model.embed_tokens.weight"])
    for name, expected in model.state_dict().items():
        if name not in state or state[name].shape != expected.shape:
            raise Unavailable(f"its checkpoint has no {name} of shape {list(expected.shape)}")
    state = {name: each if each.ndim > 1 else each.float() for name, each in state.items()}
    model.requires_grad_(False).load_state_dict(state, strict=False, assign=True)
    embedding = model.get_input_embeddings()
    embedding.weight = nn.Parameter(embedding.weight[:NUM_EMBEDDINGS].float(), False)
    embedding.padding_idx = None
    for module in model.modules():
        if isinstance(module, nn.Linear):
            module.forward = partial(_widened_linear, module)


def _widened_linear(layer: nn.Linear, input: Tensor) -> Tensor:
    output = torch.cat([input @ w.float().T for w in layer.weight.split(ROWS_AT_ONCE)], dim=-1)
    return output if layer.bias is None else output + layer.bias


def _compare(decoder: Decoder, model: Any) -> None:
    token_ids = random.Random(0).choices(
        range(min(NUM_EMBEDDINGS, decoder.vocab_size)), k=NUM_TOKENS
    )
    expected = model(torch.tensor([token_ids]), use_cache=False).logits[0].numpy()
    is_long = (decoder.blueprint.rope_switch or NUM_TOKENS) < NUM_TOKENS
    actual = decoder.step(decoder.embed(token_ids), [Span(0, NUM_TOKENS, NUM_TOKENS, [0], is_long)])
    errors = np.linalg.norm(actual - expected, axis=-1)
    spread = np.linalg.norm(expected - expected.mean(axis=-1, keepdims=True), axis=-1)
    if not (errors <= TOLERANCE * spread).all():
        raise Unavailable("the compiled step does not give the model's own logits")


if __name__ == "__main__":
    folder, variant, num_threads = sys.argv[1:]
    torch.set_num_threads(int(num_threads))
    verdict = examine(Path(folder), Kernels(variant, int(num_threads)))
    sys.stdout.buffer.write(b"\n" + msgspec.json.encode(verdict))
