"""A GGUF model sees images through its projector. `make check-llama-cpp` has the real files."""

from pathlib import Path

import gguf
import numpy as np
import pytest
from safetensors.numpy import load_file

from tests.common.gguf.test_projector import KEYS
from tests.conformance.test_media import picture
from tests.gguf_files import byte_vocabulary, write_gguf, write_llama
from tests.harness import chat, raw, run_server
from tests.tiny_vision_models import build_vision_model

TOKENS = ["<image>", "<fake_token_around_image>", "<global-img>", "<end_of_utterance>"]


def write_files(folder):
    """The `gguf` package's own table names the tower's tensors."""
    source = build_vision_model(folder / "source", "smolvlm", hidden_size=64)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.MMPROJ, 1)
    tower = {
        names.get_name(name, (".weight", ".bias")): weight
        for name, weight in load_file(Path(source, "model.safetensors")).items()
        if name.startswith(("model.vision_model", "model.connector"))
    }
    keys = byte_vocabulary()
    keys["tokenizer.ggml.tokens"] += TOKENS
    keys["tokenizer.ggml.token_type"] += [3] * len(TOKENS)
    table = np.random.default_rng(0).normal(0, 0.3, (len(keys["tokenizer.ggml.tokens"]), 64))
    model = write_llama(
        folder / "model.gguf", keys, {"token_embd.weight": table, "output.weight": None}
    )
    return str(model), str(write_gguf(folder / "mmproj.gguf", "clip", KEYS, tower))


@pytest.mark.long
def test_torch_comes_only_with_the_first_image(tmp_path):
    model, projector = write_files(tmp_path)
    with run_server(engine="transformers") as server:

        def has_torch():
            return any("libtorch" in each.path for each in server.engine_process().memory_maps())

        def logprobs(request):
            request.MergeFrom(raw("", Tokens=4, IgnoreEOS=True, Logprobs=1))
            return [each["logprob"] for each in server.predict(request).logprobs]

        server.load_model(model, MMProj=projector)
        assert len(logprobs(chat("What?"))) == 4
        assert not has_torch()
        red, blue = (logprobs(chat("What?", Images=[picture(each)])) for each in ("red", "blue"))
        assert has_torch()
        assert red != blue
        # This model's template knows only text, so the placeholder is written for it.
        prompt = "<|im_start|>user\n<__media__>What?<|im_end|>\n<|im_start|>assistant\n"
        assert logprobs(raw(prompt, Images=[picture("red")])) == red
