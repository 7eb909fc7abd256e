"""A model that cannot be resolved fails with the cause."""

import json

import pytest

from enginebay.common.chat.source import read_template
from enginebay.common.config.resolve import resolve
from enginebay.common.config.schema import LoraAdapter, ModelSpec
from enginebay.common.errors import LoadError


@pytest.fixture
def model(tmp_path):
    config = {"architectures": ["InternVLChatModel"], "llm_config": {"vocab_size": 7}}
    (tmp_path / "config.json").write_text(json.dumps(config))
    return tmp_path


def resolved(folder, **fields):
    return resolve(ModelSpec(model=str(folder), **fields), "transformers", weights=False)


def test_a_nested_language_model_is_found_under_either_key(model):
    assert resolved(model).checkpoint.text_config["vocab_size"] == 7


def test_media_limits_are_read_as_numbers(model):
    config = resolved(model, engine_args={"limit_mm_per_prompt": {"image": {"count": "1"}}})
    assert config.settings.media_limits == {"image": 1}


@pytest.mark.parametrize(
    ("content", "words"),
    [("{", "not valid JSON"), ("[1]", "JSON object"), ("{}", "no config.json")],
)
def test_a_damaged_config_is_named(model, content, words):
    (model / "config.json").write_text(content)
    with pytest.raises(LoadError, match=words):
        resolved(model)


def test_no_model_and_a_file_for_a_folder_are_refused(model):
    with pytest.raises(LoadError, match="no model was named"):
        resolved("")
    with pytest.raises(LoadError, match="is a file"):
        resolved(model / "config.json")


def test_two_lora_adapters_cannot_share_a_name(model):
    with pytest.raises(LoadError, match="share a name"):
        resolved(model, adapters=(LoraAdapter("a", str(model)),) * 2)


def test_a_template_file_reads_without_its_mark_or_is_refused(model):
    path = model / "chat_template.jinja"
    path.write_text("{{ é }}", encoding="utf-8-sig")
    assert read_template(model) == {"default": "{{ é }}"}
    assert resolved(model, options=(f"chat_template:{path}",)).options.chat_template == "{{ é }}"
    path.write_text("{{ é }}", encoding="latin-1")
    with pytest.raises(LoadError, match="save it as UTF-8"):
        read_template(model)
    with pytest.raises(LoadError, match="readable file"):
        resolved(model, options=(f"chat_template:{path}",))
