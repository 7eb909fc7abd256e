import pytest

from enginebay.common.config.portable import fit_to_engine
from enginebay.common.config.schema import Settings


def fit(engine, models_dir="", **settings):
    return fit_to_engine(Settings(**settings), engine, str(models_dir), weights=False)


@pytest.mark.parametrize(
    ("engine", "key", "value", "chosen", "warning"),
    [
        ("vllm", "fp8", "FP8", "fp8", ""),
        ("sglang", "fp8", "fp8", "fp8_e4m3", ""),
        ("vllm", "auto", None, None, ""),
        ("vllm", "q8_0", "q8_0", None, "or in fp8"),
        ("vllm", None, "fp8_e5m2", "fp8_e5m2", "cache_type_v: vllm will keep both"),
        ("vllm", "fp8", "f16", None, "one type for keys and values"),
        ("sglang", "q4_0", "q4_0", None, "ignoring cache_type_k and cache_type_v"),
        ("transformers", "fp8", None, None, "ignoring cache_type_k"),
    ],
)
def test_the_caches_type_is_translated_or_warns(engine, key, value, chosen, warning, caplog):
    settings = fit(engine, cache_type_k=key, cache_type_v=value)
    assert settings.cache_type_k == settings.cache_type_v == chosen
    assert warning in caplog.text if warning else not caplog.text


@pytest.mark.parametrize("name", ["org/small", "huggingface:/org/small"])
def test_a_hub_id_survives_localais_joining_it_to_the_models_folder(name, monkeypatch):
    monkeypatch.setattr("enginebay.common.config.download.download", lambda id, *_: f"/hub/{id}")
    assert fit("vllm", "/models/", draft_model=f"/models/{name}").draft_model == "/hub/org/small"


@pytest.mark.parametrize(
    ("engine", "name", "value"),
    [
        ("transformers", "draft_model", "small"),
        ("vllm", "draft_model", "small.gguf"),
        ("sglang", "draft_model", "./absent"),
        ("vllm", "main_gpu", "1"),
    ],
)
def test_what_the_engine_cannot_use_warns_by_name(engine, name, value, tmp_path, caplog):
    (tmp_path / "small").mkdir()
    assert fit(engine, tmp_path, **{name: value}) == Settings()
    assert f"ignoring {name}: " in caplog.text
