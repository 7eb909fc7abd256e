"""Encoder-decoder models on the engine, against transformers' `generate`."""

import asyncio
import functools
from contextlib import aclosing

import pytest
import torch
import transformers as hf

from enginebay.backends.transformers.hf.model import pick_dtype
from enginebay.common.config.resolve import resolve
from enginebay.common.config.schema import LoraAdapter, ModelSpec
from enginebay.common.errors import LoadError, PromptTooLong
from tests.backends.transformers.helpers import (
    ask,
    assert_drained,
    preempt_once,
    random_prompt,
    reference_model,
    request,
)
from tests.tiny_encoder_decoders import ENCODER_DECODERS, build_encoder_decoder, generated
from tests.tiny_models import BOS, EOS, build_lora

PROMPTS = [random_prompt(length) for length in (29, 1, 7)]
FAMILIES = [
    pytest.param(name, marks=() if name == "t5" else pytest.mark.long) for name in ENCODER_DECODERS
]

ask_to_end = functools.partial(ask, stop_token_ids=(EOS,))
reference = functools.partial(reference_model, auto_class=hf.AutoModelForSeq2SeqLM)


@pytest.fixture(scope="module")
def t5(tmp_path_factory):
    return build_encoder_decoder(tmp_path_factory.mktemp("t5"), "t5")


@pytest.fixture(scope="module")
def bart(tmp_path_factory):
    return build_encoder_decoder(tmp_path_factory.mktemp("bart"), "bart", forced_bos_token_id=BOS)


async def greedy_outputs(engine, max_tokens=12, **fields):
    replies = await asyncio.gather(*(ask_to_end(engine, p, max_tokens, **fields) for p in PROMPTS))
    return [reply.token_ids for reply in replies]


@pytest.mark.parametrize("family", FAMILIES)
async def test_greedy_output_is_generates_together_and_after_preemption(load, tmp_path, family):
    folder = build_encoder_decoder(tmp_path, family)
    model, engine = reference(folder), await load(folder)
    expected = [generated(model, prompt, 12) for prompt in PROMPTS]
    assert len(set(map(tuple, expected))) > 1, "the output must depend on the prompt"
    assert await greedy_outputs(engine) == expected
    preempt_once(engine, after_tokens=4)
    assert await greedy_outputs(engine) == expected
    assert engine.stepper.scheduler.num_preemptions
    assert_drained(engine)


RULES = {
    "forced_bos_token_id": lambda plain: 7,
    "forced_eos_token_id": lambda plain: None,
    "min_length": lambda plain: plain.index(plain[2]) + 2,
    "min_new_tokens": lambda plain: plain.index(plain[2]) + 1,
    "no_repeat_ngram_size": lambda plain: 2,
    "encoder_no_repeat_ngram_size": lambda plain: 1,
    "encoder_repetition_penalty": lambda plain: 3.0,
    "bad_words_ids": lambda plain: [[EOS], plain[1:3], [plain[-2]]],
    "suppress_tokens": lambda plain: plain[:4],
    "begin_suppress_tokens": lambda plain: plain[:1],
}
"""For each setting of generation_config, a value that changes the output `plain`."""


@pytest.mark.long
@pytest.mark.parametrize("rule", RULES)
async def test_generation_config_applies_as_in_generate(load, tmp_path, rule):
    prompt = [*range(0, 248, 4), 187, 197]
    model = reference(build_encoder_decoder(tmp_path, "bart"))
    plain = generated(model, prompt, 24)
    ends = [EOS, plain[2]] if rule.startswith("min") else [EOS]
    folder = build_encoder_decoder(
        tmp_path, "bart", eos_token_id=ends, **{rule: RULES[rule](plain)}
    )
    expected = generated(reference(folder), prompt, 24)
    assert expected != generated(model, prompt, 24, eos_token_id=ends)
    reply = await ask(await load(folder), prompt, 24, stop_token_ids=tuple(ends))
    assert reply.token_ids == expected


async def test_settings_that_do_not_apply_are_named(load, tmp_path, caplog):
    await load(build_encoder_decoder(tmp_path, "t5", num_beams=4))
    assert "num_beams of 4" in caplog.text
    assert "length_penalty" not in caplog.text


async def test_forced_tokens_count_but_do_not_stop_or_enter_a_grammar(load, bart):
    engine = await load(bart)
    reply = await ask_to_end(engine, PROMPTS[0], 5)
    assert (reply.token_ids[0], reply.token_ids[4:], reply.finish_reason) == (BOS, [EOS], "length")
    reply = await ask_to_end(engine, PROMPTS[0], 4, grammar='start: "abcd"')
    assert hf.AutoTokenizer.from_pretrained(bart).decode(reply.token_ids[1:]) == "abc"


async def test_penalties_see_the_decoder_alone_and_logprobs_are_the_models(load, bart):
    model, prompt = reference(bart), list(range(0, 256, 4))
    reply = await ask_to_end(await load(bart), prompt, 24, repetition_penalty=3.0, logprobs=0)
    assert reply.token_ids == generated(model, prompt, 24, repetition_penalty=3.0)
    assert reply.token_ids != generated(model, prompt, 24)
    with torch.no_grad():
        logits = model(torch.tensor([prompt]), labels=torch.tensor([reply.token_ids])).logits[0]
    expected = logits.log_softmax(-1)[range(len(logits)), reply.token_ids].tolist()
    assert [each.logprob for each in reply.logprobs] == pytest.approx(expected, abs=1e-3)


async def test_the_prompt_and_the_output_each_have_the_whole_window(load, bart):
    engine = await load(bart, max_model_len=100)
    reply = await ask(engine, random_prompt(64), None)
    assert (reply.prompt.num_tokens, len(reply.token_ids)) == (64, 64)
    with pytest.raises(PromptTooLong, match="65 tokens, and the model's encoder reads 64"):
        await ask(engine, random_prompt(65))


async def test_relative_positions_allow_a_longer_window(load, t5):
    assert (
        resolve(ModelSpec(model=t5, context_size=100), "transformers").settings.max_model_len == 100
    )
    prompt = random_prompt(100)
    reply = await ask_to_end(await load(t5, max_model_len=100), prompt)
    assert reply.token_ids == generated(reference(t5), prompt, 12)


async def test_a_small_budget_shortens_both_sides_and_requests_still_finish(load, bart):
    engine = await load(bart, kv_cache_memory_bytes=48 * 700)
    assert (engine.info.context_length, engine.info.max_output_tokens) == (24, 24)
    replies = await asyncio.gather(*(ask(engine, random_prompt(24, n), None) for n in range(3)))
    assert [len(reply.token_ids) for reply in replies] == [24] * 3


async def test_sequences_with_one_prompt_share_its_encoding_until_they_are_cancelled(load, t5):
    engine = await load(t5, max_model_len=4096)
    runner, calls = engine.stepper.runner, []
    runner.model.get_encoder().register_forward_hook(lambda *_: calls.append(None))
    async with aclosing(engine.generate(request(PROMPTS[0], 4096))) as steps:
        await anext(steps)
        drawn = [await ask(engine, PROMPTS[0], temperature=50.0, seed=seed) for seed in (1, 1, 2)]
    assert drawn[0].token_ids == drawn[1].token_ids != drawn[2].token_ids
    assert len(calls) == 1
    await ask(engine, PROMPTS[1], 1)
    assert_drained(engine)
    assert not runner._encodings


@pytest.mark.long
async def test_lora_applies_to_both_halves(load, t5, tmp_path):
    from peft import PeftModel

    path = build_lora(tmp_path, t5, targets=("q", "v"), auto_class=hf.AutoModelForSeq2SeqLM)
    engine = await load(t5, (LoraAdapter("tuned", path),))
    base, tuned = reference(t5), PeftModel.from_pretrained(reference(t5), path)
    expected = [[generated(model, prompt, 12) for prompt in PROMPTS] for model in (base, tuned)]
    assert expected[0] != expected[1]
    both = greedy_outputs(engine), greedy_outputs(engine, adapter="tuned")
    assert await asyncio.gather(*both) == expected


@pytest.mark.long
async def test_int8_quantizes_both_halves(load, bart):
    engine = await load(bart, quantization="int8")
    layers = engine.stepper.runner.model.model
    for weight in (half.layers[0].fc1.weight for half in (layers.encoder, layers.decoder)):
        assert weight.weight_bytes < 1.5 * weight.numel()
    (first,) = (await ask(engine, PROMPTS[1], 1, logprobs=5)).logprobs
    with torch.no_grad():
        logits = reference(bart)(torch.tensor(PROMPTS[1:2]), labels=torch.tensor([[BOS]])).logits
    expected = logits[0, 0].log_softmax(-1)[[token for token, _ in first.top]].tolist()
    assert [logprob for _, logprob in first.top] == pytest.approx(expected, abs=0.2)


def test_t5_is_not_given_float16_unasked(t5, bart, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda including_emulation: False)
    configs = [
        resolve(ModelSpec(model=m, fields={"f16": True}), "transformers") for m in (t5, bart)
    ]
    dtypes = [pick_dtype(config, torch.device("cuda")) for config in configs]
    assert dtypes == [torch.float32, torch.float16]


async def test_an_encoder_of_images_is_refused(load, tmp_path):
    config = hf.VisionEncoderDecoderConfig.from_encoder_decoder_configs(
        hf.ViTConfig(), hf.BertConfig()
    )
    config.architectures = ["VisionEncoderDecoderModel"]
    config.save_pretrained(tmp_path)
    with pytest.raises(LoadError, match="does not read text"):
        await load(str(tmp_path))


@pytest.mark.parametrize("engine", ["vllm", "sglang", "trtllm"])
def test_other_engines_point_to_this_one(t5, engine):
    with pytest.raises(LoadError, match=f"only on the embedded engine, not on {engine}"):
        resolve(ModelSpec(model=t5, type="AutoModelForSeq2SeqLM"), engine)
    assert (
        resolve(ModelSpec(model=t5, type="SentenceTransformer"), engine).checkpoint.task == "embed"
    )
