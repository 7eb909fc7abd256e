import json

import pytest

from enginebay.common.errors import LoadError
from enginebay.services.localai.backend_pb2 import ModelOptions
from enginebay.services.localai.backends_dir import BackendsDir
from enginebay.services.localai.unserved import find_stock_backend, why_handed_over


@pytest.fixture
def backends(tmp_path, monkeypatch):
    monkeypatch.setenv("LOCALAI_BACKENDS_SYSTEM_PATH", str(tmp_path / "system"))
    return tmp_path / "backends"


def install(backends, folder, *, runs=True, **metadata):
    entry = backends / folder
    entry.mkdir(parents=True)
    (entry / "metadata.json").write_text(json.dumps({"name": folder, **metadata}))
    if runs:
        (entry / "run.sh").touch()
    return entry


def replace_stock(backends):
    folder = BackendsDir(backends)
    shadows = folder.find_shadows(["transformers"])
    aside = folder.move_aside(shadows) if shadows else None
    folder.add("transformers", ["enginebay"], backends)
    return aside


def find(backends):
    return find_stock_backend(backends, "transformers", "It is speech")


@pytest.mark.parametrize(
    ("engine", "fields", "words"),
    [
        ("transformers", {"Type": "DiaForConditionalGeneration"}, "speech"),
        ("transformers", {"Type": "VibeVoiceForConditionalGeneration"}, "speech"),
        ("transformers", {"Type": "MusicgenForConditionalGeneration"}, "music"),
        ("transformers", {"Type": "OVModelForFeatureExtraction"}, "OpenVINO"),
        ("transformers", {"Type": "AutoModelForCausalLM", "Quantization": "xpu_4bit"}, "xpu_4bit"),
        ("vllm", {"Model": "qwen.Q4_K_M.GGUF"}, "GGUF"),
        ("sglang", {"Model": "org/name", "LoadFormat": "gguf"}, "GGUF"),
        ("vllm", {"Model": "s3://bucket/qwen"}, "object store"),
    ],
)
def test_the_options_give_the_reason(engine, fields, words):
    assert words in (why_handed_over(ModelOptions(**fields), engine) or "")


@pytest.mark.parametrize(
    "fields",
    [
        {},
        {"Type": "AutoModelForCausalLM", "Quantization": "bnb_4bit"},
        {"Type": "AutoModelForSeq2SeqLM"},
        {"Type": "SentenceTransformer", "Model": "org/whisper-notes"},
        {"Model": "qwen.gguf"},  # The stock transformers backend cannot load it either.
    ],
)
def test_other_models_stay(fields):
    assert why_handed_over(ModelOptions(**fields), "transformers") is None


@pytest.mark.parametrize("alias", [{"alias": "transformers"}, {}])
def test_a_meta_entry_leads_to_its_build(backends, alias):
    install(backends, "transformers", runs=False, meta_backend_for="rocm-transformers")
    install(backends, "cuda12-transformers", **alias)
    build = install(backends, "rocm-transformers", **alias)
    assert find(backends) == build
    aside = replace_stock(backends)
    assert find(backends) == (aside / build.name if alias else build)


def test_the_backend_that_was_set_aside_last_is_found(backends):
    install(backends, "transformers")
    first = replace_stock(backends)
    assert find(backends) == first / "transformers"
    install(backends, "cuda13-transformers", alias="transformers")
    second = replace_stock(backends)
    assert find(backends) == second / "cuda13-transformers"


def test_a_system_backend_is_found_where_it_is(backends, tmp_path):
    system = install(tmp_path / "system", "transformers")
    replace_stock(backends)
    assert find(backends) == system


def test_our_own_package_is_not_a_stock_backend(backends):
    package = install(backends, "cpu-enginebay", alias="transformers")
    (package / ".venvs/transformers/bin").mkdir(parents=True)
    (package / ".venvs/transformers/bin/enginebay").touch()
    install(backends, "cuda12-vllm", alias="vllm")
    with pytest.raises(LoadError, match=r"It is speech.* `local-ai backends install transformers`"):
        find(backends)
    replace_stock(backends)
    with pytest.raises(LoadError, match=r"--undo`, then `local-ai backends install transformers`"):
        find(backends)


def test_each_engine_hands_over_to_the_backend_of_its_own_name(backends):
    vllm = install(backends, "cuda12-vllm", alias="vllm")
    assert find_stock_backend(backends, "vllm", "It is GGUF") == vllm
    with pytest.raises(LoadError, match=r"install sglang`.*`backend: transformers`"):
        find_stock_backend(backends, "sglang", "It is speech")
