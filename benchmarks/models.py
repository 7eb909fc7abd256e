"""The models that the CPU comparisons run, by the names that `--models` takes."""

from pathlib import Path

from enginebay.common.config.hub import locate

from . import sides

HUB_IDS = {
    "smollm2-135m": sides.SMOLLM,
    "smollm2-1.7b": "HuggingFaceTB/SmolLM2-1.7B-Instruct",
    "granite-4.0-350m": "ibm-granite/granite-4.0-350m",
    "granite-moe": "ibm-granite/granite-3.1-1b-a400m-instruct",
}
SHAPES = {
    "qwen3.5-0.8b": {
        "model_type": "qwen3_5_text",
        **{"hidden_size": 1024, "intermediate_size": 3584, "num_hidden_layers": 24},
        **{"num_attention_heads": 8, "num_key_value_heads": 2, "head_dim": 256},
        **{"linear_num_key_heads": 16, "linear_num_value_heads": 16},
    },
}
"""Random weights in a model's shape, with SmolLM2's vocabulary and so a smaller head."""
NAMES = (*HUB_IDS, *SHAPES)
STORE = sides.ROOT / ".venvs" / "peers" / "models"


def checkpoint(name: str) -> Path:
    if name in HUB_IDS:
        return locate(HUB_IDS[name])
    if not (STORE / name / "tokenizer.json").exists():
        _write_shape(name)
    return STORE / name


def _write_shape(name: str) -> None:
    import torch
    import transformers as hf

    tokenizer = hf.AutoTokenizer.from_pretrained(sides.SMOLLM)
    config = hf.AutoConfig.for_model(
        **SHAPES[name],
        vocab_size=len(tokenizer),
        eos_token_id=tokenizer.eos_token_id,
        tie_word_embeddings=True,
    )
    torch.manual_seed(0)
    hf.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(STORE / name)
    tokenizer.save_pretrained(STORE / name)
