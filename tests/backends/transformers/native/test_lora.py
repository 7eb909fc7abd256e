"""LoRA on the compiled step gives PEFT's logits, with another adapter in each row of a batch."""

import asyncio
import subprocess
import sys

import pytest
import torch
from peft import LoraConfig, PeftModel, get_peft_model

from enginebay.common.config.schema import ALL_ADAPTERS, LoraAdapter
from tests.backends.transformers.helpers import (
    ask,
    preempt_once,
    random_prompt,
    reference_logprobs,
    reference_model,
)
from tests.tiny_models import build_lora, build_text_model

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

PROMPT = random_prompt(40)
CHOICES = {"a": ["a"], "b": ["b"], None: [], ALL_ADAPTERS: ["a", "b"]}


def train(folder, base, targets):
    """Two adapters of odd ranks, of which the second has only the first target."""
    torch.manual_seed(0)
    configs = [
        LoraConfig(r=rank, lora_alpha=rank, target_modules=names, init_lora_weights=False)
        for rank, names in ((5, targets), (3, targets[:1]))
    ]
    model = get_peft_model(reference_model(base), configs[0], "a")
    model.add_adapter("b", configs[1])
    model.save_pretrained(folder)
    return model.eval(), tuple(LoraAdapter(name, str(folder / name)) for name in "ab")


def errors(model, choice, reply):
    model.base_model.set_adapter(CHOICES[choice])
    rows = reference_logprobs(model, PROMPT + reply.token_ids[:-1])[len(PROMPT) - 1 :]
    expected = rows[range(len(rows)), reply.token_ids]
    return (torch.tensor([each.logprob for each in reply.logprobs]) - expected).abs()


@pytest.mark.parametrize(
    ("model_type", "targets"),
    [
        ("llama", ["v_proj", "q_proj", "k_proj", "o_proj", "up_proj", "down_proj", "lm_head"]),
        ("phi3", ["qkv_proj", "gate_up_proj"]),
        *(
            pytest.param(*each, marks=pytest.mark.long)
            for each in (
                ("qwen3_5_text", ["in_proj_qkv", "in_proj_a", "out_proj", "q_proj"]),
                ("deepseek_v3", ["q_b_proj", "kv_a_proj_with_mqa", "o_proj"]),
                ("gemma4_text", ["down_proj", "q_proj", "per_layer_projection"]),
                ("granite_h", ["in_proj", "input_linear"]),
            )
        ),
    ],
)
async def test_each_request_gets_pefts_logits_whatever_its_neighbours(
    load, tiny, tmp_path, model_type, targets
):
    model, adapters = train(tmp_path, tiny(model_type), targets)
    engine = await load(tiny(model_type), adapters, max_num_batched_tokens=24)
    assert engine.info.runtime == "compiled"
    alone = [await ask(engine, PROMPT, adapter=choice, logprobs=0) for choice in CHOICES]
    assert len({reply.logprobs[0].logprob for reply in alone}) == len(CHOICES)
    for choice, reply in zip(CHOICES, alone, strict=True):
        assert errors(model, choice, reply).max() < 2e-3
    preempt_once(engine, after_tokens=4)
    together = await asyncio.gather(*(ask(engine, PROMPT, adapter=c, logprobs=0) for c in CHOICES))
    assert [reply.logprobs for reply in together] == [reply.logprobs for reply in alone]


@pytest.mark.parametrize(("quantization", "tolerance"), [("int8", 0.02), ("int4", 0.2)])
async def test_over_quantized_weights_and_a_tied_head(load, tmp_path, quantization, tolerance):
    sizes = {"hidden_size": 128, "intermediate_size": 256, "initializer_range": 0.05}
    base = build_text_model(tmp_path / "base", tie_word_embeddings=True, **sizes)
    model, adapters = train(tmp_path, base, ["v_proj", "down_proj", "lm_head"])
    engine = await load(base, adapters, quantization=quantization)
    assert engine.info.runtime == "compiled"
    reply = await ask(engine, PROMPT, adapter="a", logprobs=0)
    assert errors(model, "a", reply).mean() < tolerance < errors(model, None, reply).mean()


async def test_what_the_step_cannot_apply_goes_to_torch(load, tiny, tmp_path, caplog):
    caplog.set_level("INFO")
    base = tiny("deepseek_v3")
    path = build_lora(tmp_path, base, targets=["kv_b_proj"])
    engine = await load(base, (LoraAdapter("a", path),))
    assert "on torch, because the compiled step cannot apply 'a' to layers.0" in caplog.text
    (first,) = (await ask(engine, PROMPT, 1, adapter="a", logprobs=0)).logprobs
    expected = reference_logprobs(PeftModel.from_pretrained(reference_model(base), path), PROMPT)
    assert first.logprob == pytest.approx(expected[-1].max().item(), abs=1e-3)


async def test_a_later_load_imports_no_torch(load, tiny, tmp_path):
    await load(tiny())
    script = """if True:
        import asyncio, sys
        from enginebay.backends import start_engine
        from enginebay.common.config.resolve import resolve
        from enginebay.common.config.schema import LoraAdapter, ModelSpec

        async def main(model, adapter):
            adapters, device = (LoraAdapter("a", adapter),), {"device": "cpu"}
            spec = ModelSpec(model=model, adapters=adapters, engine_args=device)
            engine = await start_engine(resolve(spec, "transformers"))
            await engine.close()
            assert engine.info.runtime == "compiled" and "torch" not in sys.modules

        asyncio.run(main(*sys.argv[1:]))
    """
    subprocess.run([sys.executable, "-c", script, tiny(), build_lora(tmp_path, tiny())], check=True)
