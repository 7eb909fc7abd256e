"""Language models inside a vision wrapper give `generate`'s text and logprobs."""

import asyncio
from pathlib import Path

import numpy as np
import pytest
import transformers as hf
from safetensors.torch import load_file, save_file

from enginebay.backends.transformers.hf.load import probe
from enginebay.backends.transformers.hf.media import towers
from enginebay.backends.transformers.hf.paged import runner as paged
from enginebay.backends.transformers.lazy_towers import LazyTowers
from enginebay.common.config.resolve import resolve
from enginebay.common.config.schema import ModelSpec
from enginebay.common.engine import Feature
from enginebay.common.errors import EngineError, InvalidRequest
from tests.backends.transformers.helpers import (
    ask,
    assert_drained,
    greedy,
    preempt_once,
    random_prompt,
    reference_model,
)
from tests.backends.transformers.test_media import TONE, ask_about, assert_generated, item, pixels
from tests.tiny_vision_models import WRAPPERS, build_vision_model

OFTEN = {
    ("gemma3", "compiled"),
    ("qwen3_vl", "compiled"),
    ("gemma3", "paged"),
    ("qwen3_vl", "paged"),
}
CASES = [(name, "paged") for name in WRAPPERS]
CASES += [(name, "compiled") for name in WRAPPERS if name != "llama4"]


@pytest.mark.parametrize(
    ("model_type", "runtime"),
    [pytest.param(*case, marks=[pytest.mark.long] * (case not in OFTEN)) for case in CASES],
)
async def test_a_conversation_about_images(load, tmp_path, monkeypatch, model_type, runtime):
    folder = build_vision_model(tmp_path / "model", model_type)
    kernels, block_size = ("auto", 16) if runtime == "compiled" else ("off", 4)
    engine = await load(
        folder, max_num_batched_tokens=12, block_size=block_size, cpu_kernels=kernels
    )
    assert engine.info.runtime == runtime
    assert Feature.IMAGE in engine.info.features
    assert (Feature.VIDEO in engine.info.features) == model_type.startswith(("gemma4", "qwen"))
    assert (Feature.INPUT_EMBEDDINGS in engine.info.features) == (model_type != "gemma4")
    model = reference_model(folder, hf.AutoModelForImageTextToText)
    processor = hf.AutoProcessor.from_pretrained(folder)
    encoded, encode = [], towers.Towers.encode
    monkeypatch.setattr(towers.Towers, "encode", lambda *args: encoded.append(1) or encode(*args))

    async def check(text, *images):
        text = text.replace("@", processor.image_token)
        inputs = processor(
            text=[text], images=[list(images)], add_special_tokens=False, return_tensors="pt"
        )
        reply = await ask_about(engine, text, *(item("image", image) for image in images))
        assert_generated(reply, model, inputs.to(model.dtype))
        return reply.prompt

    square, wide = pixels(32, 32), pixels(16, 32)
    preempt_once(engine, after_tokens=3)
    turn = "Look at @ and say what is in it."
    first, _, text = await asyncio.gather(
        check(turn, square), check(turn, wide), ask(engine, random_prompt(20), 24)
    )
    assert text.token_ids == greedy(model, random_prompt(20), 24)
    assert engine.stepper.scheduler.num_preemptions > 0

    second = await check(turn + " A cat. And in @?", square, wide)
    assert second.num_cached_tokens > first.num_tokens - 8 - block_size
    assert (await check("Again: @ and @!", wide, square)).num_cached_tokens == 0
    assert len(encoded) == 2
    assert_drained(engine)


@pytest.mark.long
async def test_gemma4_hears_on_the_compiled_step(load, tmp_path):
    engine = await load(folder := build_vision_model(tmp_path / "model", "gemma4"))
    assert engine.info.runtime == "compiled"
    text, processor = "Hear <|audio|> well.", hf.AutoProcessor.from_pretrained(folder)
    reply = await ask_about(engine, text, item("audio", TONE, 16000))
    inputs = processor(text=[text], audio=[TONE], return_tensors="pt")
    assert_generated(reply, reference_model(folder, hf.AutoModelForImageTextToText), inputs)
    with pytest.raises(InvalidRequest, match="only the first 30 seconds"):
        await ask_about(engine, text, item("audio", np.resize(TONE, 90 * 16000), 16000))


async def test_an_untested_wrapper_is_batched_only_if_an_image_gets_its_logits(
    load, tmp_path, monkeypatch, caplog
):
    assert "qwen2_vl" not in probe.TESTED_WRAPPERS
    monkeypatch.setattr(paged, "rope_positions", lambda _: [])
    with caplog.at_level("INFO"):
        engine = await load(build_vision_model(tmp_path / "model", "qwen2_vl"), cpu_kernels="off")
    assert engine.info.runtime == "unpaged"
    assert "batching changes its logits for an image" in caplog.text


async def test_the_towers_load_without_the_language_model(tmp_path):
    folder = build_vision_model(tmp_path / "model", "gemma4")
    weights = load_file(file := Path(folder, "model.safetensors"))
    own = {
        name: each.clone()
        for name, each in weights.items()
        if "language_model" not in name and "lm_head" not in name
    }
    save_file(own, file)
    config = resolve(ModelSpec(model=folder), "transformers")
    _, media = LazyTowers(config).process(
        "<|image|>", [item("image", pixels(32, 32))], is_paged=True
    )
    assert media.span_layers == {"sliding_attention"}

    save_file(dict(list(own.items())[1:]), file)
    with pytest.raises(EngineError, match=r"cannot take media: .* lacks the weights"):
        LazyTowers(config).process("<|image|>", [item("image", pixels(32, 32))], is_paged=True)
