"""`doctor` says of each model what a real LoadModel then does with it."""

import json
import os
import re
import shutil
import subprocess

import pytest

from enginebay.services.localai.config.model_yaml import read_definitions
from tests.checkpoints import MINILM, fetch
from tests.harness import RUN_SH, run_server
from tests.services.cli.test_register import contents
from tests.services.doctor.test_routing import LINE
from tests.tiny_models import build_text_model

pytestmark = pytest.mark.long

# The checkpoint, the rest of the YAML, and whether the model loads.
MODELS = {
    "stretched": ("llama", "engine_args: {rope_scaling: {rope_type: yarn, factor: 2}}", True),
    "foreign-keys": ("llama", "draft_model: x.gguf\ngpu_layers: 9\nmax_model_length: 9", True),
    "embedder": ("minilm", "", True),
    "awq": ("llama", "quantization: awq", False),
    "xpu": ("llama", "quantization: xpu_4bit", False),
    "argument": ("llama", "engine_args: {blok_size: 32}", False),
    "adapter": ("llama", "lora_adapter: llama", False),
    "vision": ("vit", "", False),
    "speech": ("whisper", "", False),
    "weightless": ("weightless", "", False),
}
EDITS = {
    "vit": {"model_type": "vit"},
    "whisper": {"architectures": ["WhisperForConditionalGeneration"]},
    "weightless": {},
}


def run_doctor(models, **variables):
    command = [RUN_SH, "doctor", "--config", models]
    result = subprocess.run(command, capture_output=True, text=True, env=os.environ | variables)
    return result.returncode, {name: rest for name, *rest in LINE.findall(result.stdout)}


@pytest.fixture
def models(tmp_path):
    for name in ("models", "backends"):
        (tmp_path / name).mkdir()
    return tmp_path / "models"


def test_doctor_agrees_with_the_load(models):
    build_text_model(models / "llama")
    (models / "minilm").symlink_to(fetch(MINILM))
    for name, edits in EDITS.items():
        config = shutil.copytree(models / "llama", models / name) / "config.json"
        config.write_text(json.dumps(json.loads(config.read_text()) | edits))
    (models / "weightless/model.safetensors").unlink()
    for name, (checkpoint, text, _) in MODELS.items():
        head = f"name: {name}\nbackend: transformers\nparameters: {{model: {checkpoint}}}\n"
        head += "template: {use_tokenizer_template: true}\n"
        (models / f"{name}.yaml").write_text(head + text)

    status, lines = run_doctor(models)
    assert status == 1
    env = {"LOCALAI_BACKENDS_PATH": str(models.parent / "backends")}
    with run_server(engine="transformers", env=env) as server:
        for name, (_, _, loads) in MODELS.items():
            (definition,) = read_definitions(models / f"{name}.yaml")
            result = server.call("LoadModel", definition.read_options())
            verdict, reason = lines[name]
            assert (verdict, result.success) == ("served" if loads else "will fail", loads), name
            if not loads and name != "weightless":
                assert reason == re.sub(r"\s+", " ", result.message).strip()


def test_offline_it_checks_the_yaml_says_so_and_fills_no_cache(models, tmp_path):
    texts = {
        "absent": "",
        "wrong": "engine_args: {blok_size: 32}",
        "refused": "context_size: '512'",
        "speech": "type: DiaForConditionalGeneration",
    }
    for name, text in texts.items():
        head = f"name: {name}\nbackend: transformers\nparameters: {{model: org/absent}}\n"
        (models / f"{name}.yaml").write_text(head + text)
    (tmp_path / "backends/transformers").mkdir()
    (tmp_path / "backends/transformers/run.sh").touch()
    before = contents(tmp_path)
    _, lines = run_doctor(models, HF_HUB_OFFLINE="1", HF_HOME=str(tmp_path / "hub"))
    verdicts = [lines[name][0] for name in texts]
    assert verdicts == ["unchecked", "will fail", "will fail", "handed over"]
    assert "HF_HUB_OFFLINE" in lines["absent"][1]
    assert contents(tmp_path) == before
