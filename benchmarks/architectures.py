"""What each architecture gains from a batch on the embedded engine."""

import asyncio
import statistics
import tempfile
from typing import Any

from rich.table import Table

from .compare import Bench, console

NUM_STREAMS, NUM_TOKENS = 16, 32
TEXT_MODELS = (
    *("llama", "gemma2", "phi3", "gpt_oss", "deepseek_v3", "glm4_moe_lite"),
    *("qwen3_next", "granite_h", "lfm2", "nemotron_h"),
)
WRAPPED_MODELS = (
    *("gemma3", "gemma4", "mistral3", "llama4", "smolvlm"),
    *("qwen2_5_vl", "qwen3_vl", "qwen3_5"),
)
SIZES = {
    **{"hidden_size": 512, "num_attention_heads": 8, "head_dim": 64, "global_head_dim": 128},
    **{"intermediate_size": 1536, "shared_intermediate_size": 1536, "intermediate_size_mlp": 1536},
    **{"moe_intermediate_size": 384, "shared_expert_intermediate_size": 384},
    **{"kv_lora_rank": 128, "q_lora_rank": 192, "qk_rope_head_dim": 32},
    **{"qk_nope_head_dim": 64, "v_head_dim": 64},
    **{"linear_key_head_dim": 64, "linear_value_head_dim": 64},
    **{"linear_num_key_heads": 4, "linear_num_value_heads": 8},
    **{"mamba_n_heads": 16, "mamba_d_head": 64, "mamba_d_state": 64, "mamba_chunk_size": 64},
    **{"mamba_num_heads": 16, "mamba_head_dim": 64, "ssm_state_size": 64, "chunk_size": 64},
    **{"vocab_size": 8192, "vocab_size_per_layer_input": 8192, "initializer_range": 0.02},
}
"""They replace those of the tests' tiny models. Those have at most four experts in a layer; with
many more, a batch reads more of them than one stream does, and gains less."""
DEPTH = 4
"""How many times a tiny model's layers are repeated."""


def architectures(bench: Bench) -> None:
    """Sixteen streams against one, for each architecture, with random weights."""
    table = Table("", "MB", "Path", "1 stream", f"{NUM_STREAMS} streams", "Gain", title="Tokens/s")
    for name in (*TEXT_MODELS, *WRAPPED_MODELS):
        with tempfile.TemporaryDirectory() as folder:
            row = asyncio.run(_measure(_build(folder, name), bench.rounds))
        console.log(name, *row)
        table.add_row(name, *row)
    console.print(table)


def _build(folder: str, name: str) -> str:
    # These import torch, which the other benchmarks' driver does without.
    import torch
    import transformers

    from tests.tiny_models import ARCHITECTURES, build_text_model
    from tests.tiny_vision_models import WRAPPERS, build_vision_model

    transformers.logging.disable_progress_bar()
    is_wrapped = name in WRAPPED_MODELS
    fields = _enlarged(WRAPPERS[name]()[1] if is_wrapped else ARCHITECTURES[name])
    build = build_vision_model if is_wrapped else build_text_model
    return build(folder, name, dtype=torch.bfloat16, **fields)


def _enlarged(tiny: dict[str, Any]) -> dict[str, Any]:
    fields = {name: SIZES[name] for name in tiny if name in SIZES}
    fields |= {name: value * DEPTH for name, value in tiny.items() if isinstance(value, list)}
    fields["num_hidden_layers"] = tiny["num_hidden_layers"] * DEPTH
    if "kv_lora_rank" in tiny:
        fields["num_key_value_heads"] = SIZES["num_attention_heads"]
    if rope := tiny.get("rope_parameters"):
        # Heads are eight times as wide, and RoPE has a number for each pair of dimensions.
        wider = {name: value * 8 for name, value in rope.items() if name.endswith("_factor")}
        wider |= {"partial_rotary_factor": 1.0}
        wider |= {"mrope_section": [16, 8, 8]} if "mrope_section" in rope else {}
        fields["rope_parameters"] = rope | wider
    return fields


async def _measure(folder: str, num_rounds: int) -> list[str]:
    from tests.backends.transformers.helpers import running_engine, tokens_per_second

    # A random model repeats itself, which would flatter speculation.
    arguments = {"device": "cpu", "dtype": "float32", "num_speculative_tokens": 0}
    async with running_engine(folder, **arguments) as engine:
        await tokens_per_second(engine, 2, 2)
        rounds = [
            [await tokens_per_second(engine, count, NUM_TOKENS) for count in (1, NUM_STREAMS)]
            for _ in range(num_rounds)
        ]
    alone, together = map(statistics.median, zip(*rounds, strict=True))
    size = f"{engine.info.memory['weights'] / 1e6:.0f}"
    return [
        size,
        engine.info.runtime or "",
        f"{alone:,.0f}",
        f"{together:,.0f}",
        f"{together / alone:.1f}",
    ]
