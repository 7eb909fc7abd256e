"""Projectors that llama.cpp's converter made. `make check-llama-cpp` runs these."""

import subprocess
import sys

import pytest
import transformers as hf

from benchmarks import models, peers
from tests import tiny_vision_models
from tests.backends.transformers.helpers import reference_model, running_engine
from tests.backends.transformers.test_media import TONE, ask_about, assert_generated, item, pixels
from tests.checkpoints import SMOLVLM, fetch
from tests.conformance.conftest import SMALL_IMAGES
from tests.conformance.test_media import QUESTION, picture
from tests.harness import chat, raw, run_server

from . import projectors
from .converting import converted_by


@pytest.fixture(scope="module")
def converted():
    return converted_by(projectors, tiny_vision_models)


@pytest.mark.parametrize("name", projectors.TEXT_CHANGES)
async def test_a_converted_family_gives_the_logprobs_of_transformers(converted, name):
    model = reference_model(converted / name, hf.AutoModelForImageTextToText)
    processor = hf.AutoProcessor.from_pretrained(converted / name)
    text = "Look upon @, then upon @. Now tell me what is in them.".replace(
        "@", processor.image_token
    )
    images = [pixels(32, 32), pixels(24, 32, seed=1)]
    options = {"add_special_tokens": False, "return_tensors": "pt"}
    if name == "smolvlm":  # A GGUF file cannot say that images are not to be split.
        options["do_image_splitting"] = True
    media = [item("image", each) for each in images]
    if name == "gemma4":
        text, options["audio"] = f"{text} Hear {processor.audio_token}.", [TONE]
        media.append(item("audio", TONE, 16000))
    inputs = processor(text=[text], images=[images], **options)
    settings = {"mmproj": str(converted / f"{name}-mmproj.gguf"), "max_num_batched_tokens": 12}
    if name == "gemma4":
        settings["mm_processor_kwargs"] = {"max_soft_tokens": 70}
    async with running_engine(str(converted / f"{name}.gguf"), **settings) as engine:
        reply = await ask_about(engine, text, *media)
    assert reply.prompt.num_tokens == inputs.input_ids.shape[1]
    assert_generated(reply, model, inputs, tolerance=0.01)


def test_smolvlm_sees_an_image():
    files = [models.STORE / f"{kind}smolvlm-256m-Q8_0.gguf" for kind in ("", "mmproj-")]
    for file, flags in zip(files, ([], ["--mmproj"]), strict=True):
        if not file.exists():
            command = [sys.executable, peers.LLAMA_CPP_SOURCE / "convert_hf_to_gguf.py", *flags]
            command += ["--outtype", "q8_0", "--outfile", file, fetch(SMOLVLM)]
            subprocess.run(command, check=True)
    with run_server(engine="transformers") as server:
        settings = {"mm_processor_kwargs": SMALL_IMAGES}
        server.load_model(str(files[0]), settings, MMProj=str(files[1]))
        red = server.predict(chat(QUESTION, Images=[picture("red")], Tokens=4))
        assert "red" in red.message.lower()
        prompt = f"<|im_start|>User:<__media__>{QUESTION}<end_of_utterance>\nAssistant:"
        blue = server.predict(raw(prompt, Images=[picture("blue")], Tokens=4))
        assert "blue" in blue.message.lower()
