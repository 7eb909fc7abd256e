"""What a checkpoint's own files ask for holds on every engine, over gRPC and HTTP."""

import json
from pathlib import Path

import pytest
import torch
import urllib3
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.checkpoints import SMOLLM, fetch
from tests.conformance.conftest import CONTEXT, TOKEN
from tests.harness import raw
from tests.tiny_models import edit_json

PROMPT = "The capital of France is Paris. The capital of France is"
NUM_TOKENS = 16


def generate(model, tokenizer, **settings):
    inputs = tokenizer(PROMPT, return_tensors="pt")
    output = model.generate(**inputs, max_new_tokens=NUM_TOKENS, **settings)
    return output[0, inputs["input_ids"].shape[1] :].tolist()


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("has_more", [False, True], ids=["suppress_tokens", "all at once"])
def test_a_checkpoints_files_apply(load, tmp_path, has_more):
    import peft

    source = Path(fetch(SMOLLM))
    model = AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)
    tokenizer = AutoTokenizer.from_pretrained(source)
    tokenizer.save_pretrained(tmp_path)
    model.config.save_pretrained(tmp_path)
    (tmp_path / "tuned.safetensors").symlink_to(source / "model.safetensors")
    edit_json(tmp_path / "config.json", transformers_weights="tuned.safetensors", sliding_window=4)
    plain = generate(model, tokenizer)
    rules = {"suppress_tokens": plain[:1], "eos_token_id": tokenizer.eos_token_id}
    if has_more:
        torch.manual_seed(0)
        targets = ["q_proj", "v_proj", "lm_head"]
        lora = peft.LoraConfig(r=4, lora_alpha=1, target_modules=targets, init_lora_weights=False)
        model = peft.get_peft_model(model, lora)
        model.save_pretrained(tmp_path)
        rules |= {"no_repeat_ngram_size": 2, "min_new_tokens": NUM_TOKENS}
        rules["sequence_bias"] = [[[tokenizer.eos_token_id], 50.0], [tokenizer.encode(" a b"), 9.0]]
    expected = tokenizer.decode(generate(model, tokenizer, **rules), skip_special_tokens=True)
    assert expected != tokenizer.decode(plain, skip_special_tokens=True)
    if not has_more:
        rules["stop_strings"] = expected[-12:-4]
        expected = expected.partition(rules["stop_strings"])[0]
    (tmp_path / "generation_config.json").write_text(json.dumps(rules))

    server = load(SMOLLM, ModelFile=str(tmp_path), MaxModelLen=CONTEXT)
    assert server.predict(raw(PROMPT, Tokens=NUM_TOKENS)).message == expected
    reply = urllib3.request(
        "POST",
        f"{server.http_url}/v1/completions",
        json={"prompt": PROMPT, "max_tokens": NUM_TOKENS, "temperature": 0},
        headers={"Authorization": f"Bearer {TOKEN}"},
        timeout=120,
    )
    assert reply.json()["choices"][0]["text"] == expected
