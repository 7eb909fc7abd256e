"""A model and settings so small that several engines fit on one CPU."""

import json

from tests.checkpoints import SMOLLM, fetch

SMALL_ARGS = {
    "transformers": {},
    "vllm": {"kv_cache_memory_bytes": 64 << 20, "gpu_memory_utilization": 0.05},
    "sglang": {"max_total_tokens": 4096},
}
"""On top of those in each test environment's `enginebay.env`."""


def engine_args(engine, **more):
    """The flag for `run.sh`, and its value."""
    return "--engine-args", json.dumps(SMALL_ARGS[engine] | more)


def save_llama(folder, seed=0):
    """A random Llama with SmolLM2's tokenizer and template, whose own 9 heads do not halve."""
    import torch
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(fetch(SMOLLM, weights=False))
    config = transformers.LlamaConfig(
        vocab_size=len(tokenizer),
        hidden_size=256,
        intermediate_size=512,
        num_hidden_layers=4,
        num_attention_heads=4,
        num_key_value_heads=2,
        max_position_embeddings=2048,
        # Weights this large make the text depend on the whole prompt, so that a wrong cache shows.
        initializer_range=0.1,
        bos_token_id=tokenizer.bos_token_id,
        eos_token_id=tokenizer.eos_token_id,
    )
    torch.manual_seed(seed)
    transformers.LlamaForCausalLM(config).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return str(folder)
