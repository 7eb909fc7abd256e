"""`register --replace-stock` on a LocalAI that has its own transformers backend installed.

LOCALAI_STOCK_TRANSFORMERS names that backend's folder, which is copied and not changed.
"""

import io
import json
import os
import shutil
import wave
import zlib

import pytest
import yaml

from tests.checkpoints import SMOLLM
from tests.frontend.tiny_speech import save_tiny_dia
from tests.harness import wait_until_gone

STOCK = os.environ.get("LOCALAI_STOCK_TRANSFORMERS")

pytestmark = pytest.mark.skipif(not STOCK, reason="LOCALAI_STOCK_TRANSFORMERS is not set")


def link_or_copy(source, target):
    try:
        os.link(source, target)
    except OSError:
        shutil.copy2(source, target)


def install_as_the_gallery_does(backends):
    shutil.copytree(
        STOCK, backends / "cuda12-transformers", symlinks=True, copy_function=link_or_copy
    )
    (backends / "transformers").mkdir()
    for name, fields in {
        "cuda12-transformers": {"alias": "transformers"},
        "transformers": {"meta_backend_for": "cuda12-transformers"},
    }.items():
        (backends / name / "metadata.json").unlink(missing_ok=True)  # It may be a hard link.
        (backends / name / "metadata.json").write_text(json.dumps({"name": name, **fields}))


def contents(folder):
    def describe(path):
        if path.is_symlink():
            return os.readlink(path)
        return path.stat().st_mode, path.is_file() and zlib.crc32(path.read_bytes())

    return {path: describe(path) for path in folder.rglob("*")}


def add_stock_model(site, name, **keys):
    config = {"name": name, "backend": "transformers", "parameters": {"model": "dia"}}
    config |= {"context_size": 40} | keys  # The stock backend makes this many audio tokens.
    (site.models / f"{name}.yaml").write_text(yaml.safe_dump(config))


def test_chat_runs_here_speech_runs_on_the_stock_backend_and_undo_restores_it(site):
    install_as_the_gallery_does(site.backends)
    before = contents(site.backends)
    save_tiny_dia(site.models / "dia")
    site.add_model("chat", "transformers", SMOLLM)
    add_stock_model(site, "speech", type="DiaForConditionalGeneration")
    add_stock_model(site, "openvino", type="OVModelForCausalLM")
    site.register("--replace-stock")

    with site.run() as localai:
        turn = localai.chat("chat", "What is the capital of France?", max_tokens=7)
        assert turn.content == "The capital of France is Paris."
        assert turn.usage[1] == 7  # The stock backend counts no tokens.

        # This is no OpenVINO model, and these are the stock backend's words for a failed load.
        with pytest.raises(AssertionError, match="Unexpected err="):
            localai.post("/v1/completions", model="openvino", prompt="Hi")

        audio = localai.openai.audio.speech.create(model="speech", input="Hello", voice="").content
        with wave.open(io.BytesIO(audio)) as sound:
            assert sound.getnframes() > 1000
        processes = localai.backend_processes()
        assert any("backend.py" in " ".join(process.cmdline()) for process in processes)
    wait_until_gone(processes)

    site.register("--undo")
    assert contents(site.backends) == before
