"""Images, video and audio against `generate`, on each runtime."""

import asyncio
import hashlib
import threading
import weakref

import numpy as np
import pytest
import torch
import transformers as hf

from enginebay.backends.shared.audio import check_audio
from enginebay.backends.transformers.hf.media.towers import Towers
from enginebay.backends.transformers.loop import apart
from enginebay.common.config.resolve import resolve
from enginebay.common.config.schema import ModelSpec
from enginebay.common.engine import Feature, Media
from enginebay.common.engine.tensor import Tensor
from enginebay.common.errors import EngineError, InvalidRequest
from tests.backends.transformers.helpers import ask, greedy, preempt_once, reference_model, request
from tests.checkpoints import SMOLVLM, fetch
from tests.tiny_models import build_llava, build_qwen_audio, build_qwen_vl

IMAGE = "<|vision_start|><|image_pad|><|vision_end|>"
VIDEO = "<|vision_start|><|video_pad|><|vision_end|>"
AUDIO = "<|audio_bos|><|AUDIO|><|audio_eos|>"
TONE = np.sin(np.arange(8000) ** 1.3 / 100).astype(np.float32)


def pixels(*shape, seed=0):
    return np.random.default_rng(seed).integers(0, 256, (*shape, 3), np.uint8)


def item(modality, array, rate=0.0):
    return Media(modality, Tensor.from_numpy(array), hashlib.sha256(array).hexdigest(), rate)


def ask_about(engine, text, *media, max_tokens=8):
    return ask(engine, [1], max_tokens, text=text, media=media, logprobs=0)


def assert_generated(reply, model, inputs, tolerance=2e-3):
    options = {"do_sample": False, "eos_token_id": None, "max_new_tokens": len(reply.token_ids)}
    output = model.generate(**inputs, **options, output_logits=True, return_dict_in_generate=True)
    logprobs, token_ids = torch.cat(output.logits).log_softmax(-1).max(-1)
    assert reply.token_ids == token_ids.tolist()
    assert [each.logprob for each in reply.logprobs] == pytest.approx(
        logprobs.tolist(), abs=tolerance
    )


async def check(engine, folder, cases, max_tokens=8):
    """Each case is a text, its media, and the same media as the processor takes it."""
    model = reference_model(folder, hf.AutoModelForMultimodalLM)
    processor = hf.AutoProcessor.from_pretrained(folder)
    inputs = [processor(text=[text], return_tensors="pt", **given) for text, _, given in cases]
    expected = [greedy(model, None, max_tokens, **each) for each in inputs]
    *replies, text_reply = await asyncio.gather(
        *(ask_about(engine, text, *media, max_tokens=max_tokens) for text, media, _ in cases),
        ask(engine, [40, 41, 42], max_tokens),
    )
    assert [reply.token_ids for reply in replies] == expected
    assert [reply.prompt.num_tokens for reply in replies] == [x.input_ids.shape[1] for x in inputs]
    assert text_reply.token_ids == greedy(model, [40, 41, 42], max_tokens)
    return replies


@pytest.mark.parametrize("kernels", ["auto", "off"])
async def test_qwen_vl_keeps_each_requests_positions(load, tmp_path, kernels):
    folder = build_qwen_vl(tmp_path / "model")
    engine = await load(folder, max_num_batched_tokens=8, cpu_kernels=kernels)
    assert {Feature.IMAGE, Feature.VIDEO} <= engine.info.features
    small, wide, frames = pixels(56, 56), pixels(60, 200), pixels(4, 56, 84)
    video = {"videos": [frames], "do_sample_frames": False}
    video["video_metadata"] = [{"fps": 0.5, "total_num_frames": 4, "frames_indices": [0, 1, 2, 3]}]
    cases = [
        (f"a{IMAGE}b", [item("image", wide)], {"images": [wide]}),
        (
            f"{IMAGE}{IMAGE}?",
            [item("image", small), item("image", wide)],
            {"images": [small, wide]},
        ),
        (f"{VIDEO}?", [item("video", frames, 0.5)], video),
    ]
    preempt_once(engine, after_tokens=9)
    await check(engine, folder, cases, max_tokens=24)
    assert engine.stepper.scheduler.num_preemptions > 0


async def test_prefix_cache_tells_images_apart_and_skips_the_encoder(load, tmp_path, monkeypatch):
    monkeypatch.setattr(apart, "ENCODINGS_BYTES", 0)
    folder = build_llava(tmp_path / "model")
    engine = await load(folder, max_num_batched_tokens=8, block_size=4)
    assert engine.info.runtime == "paged"
    text, images = "look at <image> and tell", [pixels(32, 32, seed=seed) for seed in (0, 1)]
    replies = await check(
        engine, folder, [(text, [item("image", x)], {"images": [x]}) for x in images]
    )
    assert sorted(reply.prompt.num_cached_tokens for reply in replies) == [0, 8]
    monkeypatch.delattr(Towers, "encode")
    again = await ask_about(engine, text, item("image", images[1]))
    assert (again.token_ids, again.prompt.num_cached_tokens) == (replies[1].token_ids, 32)


@pytest.fixture
async def paused(load, tmp_path):
    """An engine, with a request whose image is held in the first of the tower's two layers."""
    engine = await load(build_llava(tmp_path / "model"))
    first, second = engine.stepper.runner.model.model.vision_tower.encoder.layers
    began, may_go_on = threading.Event(), threading.Event()

    def pause(*_):
        began.set()
        may_go_on.wait(60)

    first.register_forward_hook(pause)
    asking = asyncio.create_task(ask_about(engine, "<image>?", item("image", pixels(32, 32))))
    assert await asyncio.to_thread(began.wait, 60)
    yield engine, asking, may_go_on.set, second
    may_go_on.set()
    await asyncio.wait([asking])


async def test_text_flows_while_an_image_is_encoded(paused):
    engine, asking, go_on, second = paused
    assert len((await asyncio.wait_for(ask(engine, [1, 2], 5), 30)).token_ids) == 5
    second.register_forward_hook(lambda *_: 1 / 0)
    go_on()
    with pytest.raises(EngineError, match="ZeroDivisionError"):
        await asking


async def test_a_cancel_stops_an_images_encoding(paused):
    (engine, asking, go_on, second), passed = paused, []
    second.register_forward_hook(lambda *_: passed.append(1))
    asking.cancel()
    await asyncio.sleep(0)
    go_on()
    other = item("image", pixels(32, 32, seed=1))
    assert len((await ask_about(engine, "<image>?", other)).token_ids) == 8
    await asyncio.wait([asking])
    assert passed == [1]


async def test_the_sequences_of_a_request_share_its_processed_media(load, tmp_path):
    engine = await load(build_llava(tmp_path / "model"))
    image, other = (item("image", pixels(32, 32, seed=seed)) for seed in (0, 1))
    first, second, third = (
        engine._prepare(request([1], text="<image>?", media=(each,)))
        for each in (image, image, other)
    )
    assert first.media is second.media is not third.media
    assert first.token_ids is not second.token_ids
    shared = weakref.ref(first.media)
    del first, second
    assert shared() is None


async def test_audio(load, tmp_path):
    folder = build_qwen_audio(tmp_path / "model")
    engine = await load(folder, max_num_batched_tokens=16)
    assert engine.info.features & {Feature.IMAGE, Feature.AUDIO} == {Feature.AUDIO}
    tones = [
        np.sin(np.arange(n) * step).astype(np.float32) for n, step in [(8000, 0.1), (12000, 1)]
    ]
    cases = [
        (f"{AUDIO}hm", [item("audio", tone, 16000)], {"audio": [tone], "sampling_rate": 16000})
        for tone in tones
    ]
    await check(engine, folder, cases)

    long = item("audio", np.resize(tones[0], 90 * 16000), 16000)
    with pytest.raises(InvalidRequest, match="only the first 30 seconds of a clip, and one has 90"):
        await ask_about(engine, AUDIO, long)
    config = resolve(ModelSpec(model=folder), "transformers")
    check_audio(config, [item("audio", np.resize(tones[0], 30 * 16000), 16000)])
    with pytest.raises(InvalidRequest, match="only the first 30 seconds"):
        check_audio(config, [item("audio", np.zeros(31 * 16000, np.float32), 16000)])


async def test_media_that_does_not_fit_the_prompt_is_refused(load, tmp_path):
    folder = build_qwen_vl(tmp_path / "model")
    engine = await load(folder, max_model_len=16, limit_mm_per_prompt={"image": 2})
    image = item("image", pixels(56, 56))
    for text, media, message in [
        ("no placeholder", [image], "has 0 .* placeholders for 1 image"),
        (IMAGE * 2, [image], "has 2 .* placeholders for 1 image"),
        (IMAGE + VIDEO, [image], "has 1 .* placeholders for 0 video"),
        (IMAGE * 3, [image] * 3, "limit_mm_per_prompt"),
        (IMAGE, [item("image", pixels(112, 112))], "the prompt has 18 tokens"),
        (IMAGE, [item("image", pixels(1, 900))], "processor refused"),
        (AUDIO, [item("audio", np.zeros(9, np.float32), 16000)], "audio input"),
    ]:
        with pytest.raises(InvalidRequest, match=message):
            await ask_about(engine, text, *media)


@pytest.mark.slow
async def test_smolvlm(load):
    folder, kwargs = fetch(SMOLVLM), {"size": {"longest_edge": 512}}
    engine = await load(folder, mm_processor_kwargs=kwargs)
    assert engine.info.runtime == "compiled"
    red = np.full((64, 64, 3), (220, 0, 0), np.uint8)
    text = "<|im_start|>User:<image>What colour is this?<end_of_utterance>\nAssistant:"
    (reply,) = await check(
        engine, folder, [(text, [item("image", red)], {"images": [red]} | kwargs)], 4
    )
    assert "red" in hf.AutoTokenizer.from_pretrained(folder).decode(reply.token_ids).lower()
