import json

import pytest

from enginebay.common.errors import LoadError, NotServed
from enginebay.services.localai.backend_pb2 import ModelOptions
from enginebay.services.localai.config.model_yaml import read_definitions
from enginebay.services.localai.handover import reasons
from enginebay.services.localai.handover.reasons import check_served, find_stock_backend
from enginebay.services.localai.registration.backends_dir import BackendsDir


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


def why_handed_over(options, *args):
    try:
        check_served(options, "transformers", *args)
    except NotServed as error:
        return error.reason
    return None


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
        ("transformers", {"Model": "m.gguf", "LoraAdapters": ["a.gguf"]}, "LoRA"),
        ("transformers", {"Model": "m.gguf", "Overrides": ["a=int:1"]}, "overrides"),
        *(
            ("transformers", {"Model": "m.gguf", "Options": [option]}, option)
            for option in ("grpc_servers:a", "context_shift:true", "embd_normalize:1", "--dry:1")
        ),
    ],
)
def test_the_options_give_the_reason(engine, fields, words):
    with pytest.raises(NotServed, match=words):
        check_served(ModelOptions(**fields), engine)


@pytest.mark.parametrize(
    "fields",
    [
        {},
        {"Type": "AutoModelForCausalLM", "Quantization": "bnb_4bit"},
        {"Type": "AutoModelForSeq2SeqLM"},
        {"Type": "SentenceTransformer", "Model": "org/whisper-notes"},
        {
            "Model": "m.gguf",
            "Options": ["context_shift:false", "--max-model-len:9", "spec_n_max:6"],
        },
        {"Model": "m.gguf", "Options": ["pooling:none", "embd_normalize:1"]},
    ],
)
def test_other_models_stay(fields):
    assert why_handed_over(ModelOptions(**fields)) is None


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


@pytest.mark.parametrize(
    ("build", "has_gpu", "gpu_layers", "is_handed_over"),
    [
        ("cuda12-llama-cpp", True, 99999999, True),
        ("vulkan-llama-cpp", True, 20, True),
        ("cuda12-llama-cpp", True, 0, False),
        ("cuda12-llama-cpp", False, 99999999, False),
        ("cpu-llama-cpp", True, 99999999, False),
    ],
)
def test_a_gguf_file_goes_to_a_gpu(
    backends, monkeypatch, build, has_gpu, gpu_layers, is_handed_over
):
    install(backends, build, alias="llama-cpp")
    monkeypatch.setattr(reasons, "_may_have_any_gpu", lambda: has_gpu)
    options = ModelOptions(Model="m.gguf", NGPULayers=gpu_layers)
    assert bool(why_handed_over(options, backends)) == is_handed_over


@pytest.mark.parametrize(("line", "reason"), [("mirostat: 2", "'mirostat'"), ("mirostat: 0", "")])
def test_a_sampler_that_only_llama_cpp_has_is_found_in_the_yaml(tmp_path, line, reason):
    (tmp_path / "m.yaml").write_text(line)
    found = why_handed_over(
        ModelOptions(Model="m.gguf"), None, read_definitions(tmp_path / "m.yaml")
    )
    assert found == (f"only llama.cpp has {reason}" if reason else None)
