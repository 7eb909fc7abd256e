import math

import pytest

from enginebay.common.config.rope import apply_rope
from enginebay.common.config.schema import Checkpoint, Pooling, Rope
from enginebay.common.errors import LoadError

OLD = {"rope_theta": 1e4, "rope_scaling": None}
NEW = {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4}}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 100}
LLAMA3 = {"rope_theta": 1e4, "rope_scaling": {"rope_type": "llama3", "factor": 8.0}}
STRETCH = {"rope_scaling": "yarn", "rope_freq_scale": 0.25}


def apply(config, engine="vllm", window=100, **rope):
    checkpoint = Checkpoint(
        path="/m",
        hf_config=config,
        task="generate",
        window=window,
        eos_token_ids=(),
        pooling=Pooling(),
    )
    return apply_rope(checkpoint, Rope(**rope), engine)


@pytest.mark.parametrize(
    ("config", "rope", "changes", "window"),
    [
        (OLD, {"rope_freq_base": 5e5}, {"rope_theta": 5e5}, 100),
        (
            OLD,
            {"rope_freq_scale": 0.5},
            {"rope_scaling": {"rope_type": "linear", "type": "linear", "factor": 2.0}},
            200,
        ),
        (
            OLD,
            STRETCH | {"yarn_beta_fast": 16.0},
            {
                "rope_scaling": YARN | {"type": "yarn", "beta_fast": 16.0},
                "max_position_embeddings": 400,
            },
            400,
        ),
        (
            NEW,
            {"rope_scaling": {"type": "yarn", "factor": 4}},
            {
                "rope_parameters": YARN | {"type": "yarn", "rope_theta": 1e4},
                "max_position_embeddings": 400,
            },
            400,
        ),
        (
            LLAMA3,
            {"rope_freq_base": 5e5},
            {"rope_theta": 5e5, "rope_scaling": LLAMA3["rope_scaling"] | {"type": "llama3"}},
            100,
        ),
    ],
)
def test_settings_are_written_in_the_files_own_spelling(config, rope, changes, window, caplog):
    checkpoint = apply(config, **rope)
    assert (checkpoint.hf_config, checkpoint.window) == (config | changes, window)
    assert checkpoint.is_config_edited
    assert not caplog.messages


@pytest.mark.parametrize(
    ("rope", "window"), [({"rope_scaling": "none"}, 100), ({"rope_freq_scale": 0.125}, 800)]
)
def test_a_checkpoints_own_yarn_is_replaced_not_multiplied(rope, window):
    checkpoint = apply(OLD | {"rope_scaling": YARN}, window=400, **rope)
    assert checkpoint.window == checkpoint.hf_config["max_position_embeddings"] == window


def test_only_the_language_models_full_layers_change():
    sliding = {"rope_type": "default", "rope_theta": 10.0}
    by_layer = {"full_attention": NEW["rope_parameters"], "sliding_attention": sliding}
    config = apply({"text_config": {"rope_parameters": by_layer}}, **STRETCH).hf_config
    assert config["text_config"]["rope_parameters"] == {
        "full_attention": YARN | {"rope_theta": 1e4},
        "sliding_attention": sliding,
    }


def test_the_attention_factor_multiplies_yarns_own():
    def parameters(engine):
        return apply(NEW, engine, **STRETCH, yarn_attn_factor=2.0).hf_config["rope_parameters"]

    assert parameters("vllm")["attention_factor"] == pytest.approx(2 + 0.2 * math.log(4))
    assert parameters("sglang")["attn_factor"] == 2


@pytest.mark.parametrize(
    ("config", "rope"),
    [
        ({"model_type": "gpt2"}, {"rope_freq_base": 5e5}),
        (OLD | {"position_embedding_type": "nope"}, {"rope_freq_base": 5e5}),
        (LLAMA3, {"rope_freq_scale": 0.5}),
        (OLD, {"rope_scaling": "yarn"}),
        (OLD, {"rope_scaling": "cubic"}),
        (OLD, {"rope_freq_scale": 2.0}),
        (OLD, {"yarn_beta_slow": 2.0}),
        (OLD | {"rope_scaling": YARN}, {"yarn_ext_factor": 0.5}),
    ],
)
def test_what_cannot_apply_warns_by_name(config, rope, caplog):
    assert not apply(config, **rope).is_config_edited
    assert f"ignoring {next(iter(rope))}: " in caplog.text


@pytest.mark.parametrize("scaling", [{"factor": 2}, {"type": "yarn"}, YARN | {"factor": "many"}])
def test_an_incomplete_mapping_is_refused(scaling):
    with pytest.raises(LoadError, match="rope_type and a factor"):
        apply(OLD, rope_scaling=scaling)
