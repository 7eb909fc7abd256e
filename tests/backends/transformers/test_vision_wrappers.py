"""Language models inside a vision wrapper are batched, and give `generate`'s greedy text."""

import asyncio

import pytest
import transformers as hf

from enginebay.backends.transformers.load import probe
from enginebay.backends.transformers.run import encoders, paged
from tests.backends.transformers.helpers import (
    ask,
    assert_drained,
    greedy,
    preempt_once,
    random_prompt,
    reference_model,
)
from tests.backends.transformers.test_media import ask_about, item, pixels
from tests.tiny_vision_models import WRAPPERS, build_vision_model

OFTEN = ("gemma3", "qwen3_vl")


@pytest.mark.parametrize(
    "model_type",
    [name if name in OFTEN else pytest.param(name, marks=pytest.mark.long) for name in WRAPPERS],
)
async def test_a_conversation_about_images(load, tmp_path, monkeypatch, model_type):
    folder = build_vision_model(tmp_path / "model", model_type)
    engine = await load(folder, max_num_batched_tokens=12, block_size=4)
    assert engine.stepper.runner.is_paged
    model = reference_model(folder, hf.AutoModelForImageTextToText)
    processor = hf.AutoProcessor.from_pretrained(folder)
    encoded, run_encoder = [], encoders.Encoders._run_encoder
    monkeypatch.setattr(
        encoders.Encoders, "_run_encoder", lambda *args: encoded.append(1) or run_encoder(*args)
    )

    async def check(text, *images):
        text = text.replace("@", processor.image_token)
        inputs = processor(
            text=[text], images=[list(images)], add_special_tokens=False, return_tensors="pt"
        )
        expected = greedy(model, None, 8, **inputs.to(model.dtype))
        reply = await ask_about(engine, text, *(item("image", image) for image in images))
        assert reply.token_ids == expected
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
    assert second.num_cached_tokens > first.num_tokens - 12
    assert (await check("Again: @ and @!", wide, square)).num_cached_tokens == 0
    assert len(encoded) == 2
    assert_drained(engine)


async def test_an_untested_wrapper_is_batched_only_if_an_image_gets_its_logits(
    load, tmp_path, monkeypatch, caplog
):
    assert "qwen2_vl" not in probe.TESTED_WRAPPERS
    monkeypatch.setattr(paged, "rope_positions", lambda _: [])
    with caplog.at_level("INFO"):
        engine = await load(build_vision_model(tmp_path / "model", "qwen2_vl"))
    assert not engine.stepper.runner.is_paged
    assert "batching changes its logits for an image" in caplog.text
