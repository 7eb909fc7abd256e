import json

import pytest

from enginebay.common.config.resolve import resolve
from enginebay.common.engine import EngineInfo, Feature
from enginebay.common.pipeline.defaults import usable_defaults
from enginebay.common.pipeline.validation import Validator
from enginebay.services.localai.config.model_yaml import read_model_yaml

SHIPPED = {"temperature": 0.6, "top_k": 20, "top_p": 0.95}


@pytest.fixture
def defaults(tmp_path):
    def read(generation_config, parameters="", options=""):
        (tmp_path / "m").mkdir()
        (tmp_path / "m/config.json").write_text('{"architectures": ["LlamaForCausalLM"]}')
        (tmp_path / "m/generation_config.json").write_text(json.dumps(generation_config))
        path = tmp_path / "model.yaml"
        path.write_text(f"parameters: {{model: m, {parameters}}}\noptions: [{options}]")
        config = resolve(read_model_yaml(path, "scripted"), "scripted", weights=False)
        sizes = {"context_length": 9, "vocab_size": 99, "hidden_size": 1}
        features = frozenset({Feature.GENERATE})
        info = EngineInfo(version="", features=features, device="", dtype="", **sizes)
        return usable_defaults(config, Validator(config, info))

    return read


def test_the_yaml_outranks_the_checkpoint(defaults):
    parameters = "temperature: 0, top_k: -1, repeat_penalty: 1.1, max_tokens: 0, seed: 0"
    assert defaults(SHIPPED | {"max_new_tokens": 9}, parameters) == {
        "temperature": 0,
        "top_k": 0,
        "top_p": 0.95,
        "repetition_penalty": 1.1,
        "max_tokens": None,
        "seed": 0,
    }


def test_an_option_turns_both_off(defaults):
    assert defaults(SHIPPED, "temperature: 0", "sampling_defaults=false") == {}


def test_the_servers_own_length_outranks_the_checkpoints(defaults):
    assert defaults({"max_new_tokens": 9}, options="max_new_tokens=5") == {}


def test_a_checkpoint_that_does_not_sample_is_greedy(defaults):
    assert defaults({"do_sample": False, "temperature": 0.6}) == {"temperature": 0}


def test_a_default_that_would_fail_every_request_is_dropped(defaults, caplog):
    assert defaults(SHIPPED | {"min_p": 0.1, "typical_p": 7, "repetition_penalty": None}) == SHIPPED
    assert "default min_p" in caplog.text
