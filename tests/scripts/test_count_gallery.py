import yaml

from scripts.count_gallery import count


def entry(name, **overrides):
    overrides = {"parameters": {"model": f"llama-cpp/models/{name}.gguf"}} | overrides
    return {"name": name, "url": "github:org/repo/gallery/base.yaml@main", "overrides": overrides}


def test_entries_are_judged_by_their_settings_and_their_words(tmp_path):
    (tmp_path / "base.yaml").write_text("config_file: 'backend: llama-cpp'")
    entries = [
        entry("Qwen3.5-4B-Q4_K_M", mmproj="mmproj.gguf", options=["use_jinja:true"]),
        entry("Qwen3-4B-IQ2_XS"),
        entry("nameless-Q8_0"),
        entry("Llama-3-8B", mirostat=2),
        entry("Llama-3-8B", dtype="float17"),
        entry("whisper", backend="whisper"),
    ]
    (tmp_path / "index.yaml").write_text(yaml.safe_dump(entries))
    verdicts = [verdict for verdict, _ in count(tmp_path / "index.yaml")]
    assert verdicts == ["served", *["handed over"] * 3, "will fail"]
