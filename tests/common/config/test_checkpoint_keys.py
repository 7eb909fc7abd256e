"""Each setting that transformers or PEFT knows is applied, logged, refused or harmless."""

import dataclasses
import inspect
import json
from pathlib import Path

import pytest

from enginebay.backends.shared import lora
from enginebay.common.config import generation_config
from enginebay.common.config.resolve import resolve
from enginebay.common.config.schema import GenerationRules, ModelSpec
from enginebay.common.config.sliding_window import FAMILIES_WITHOUT_WINDOW
from enginebay.common.config.weight_files import missing_weights, weight_files
from enginebay.common.errors import LoadError

SAME_TOKENS = """
    use_cache cache_implementation cache_config max_cache_len prefill_chunk_size low_memory
    compile_config disable_compile continuous_batching_config renormalize_logits early_stopping
    remove_invalid_values output_attentions output_hidden_states output_scores output_logits
    return_dict_in_generate pad_token_id use_mtp is_assistant num_assistant_tokens speculation_type
    num_assistant_tokens_schedule assistant_confidence_threshold prompt_lookup_num_tokens
    max_matching_ngram_size assistant_early_exit assistant_lookbehind target_lookbehind
    assistant_ensemble_weight transformers_version _from_model_config
"""
ONLY_FOR_TRAINING_OR_IN_THE_WEIGHTS = """
    task_type auto_mapping peft_version inference_mode r target_modules exclude_modules lora_dropout
    fan_in_fan_out layers_to_transform layers_pattern rank_pattern megatron_config megatron_core
    loftq_config eva_config corda_config astra_config lora_ga_config velora_config qalora_group_size
    monteclora_config runtime_config ensure_weight_tying
"""


@pytest.fixture
def configure(tmp_path):
    def read(generation=None, engine="transformers", options=(), context_size=0, **config):
        config = {"model_type": "llama", "max_position_embeddings": 100} | config
        (tmp_path / "config.json").write_text(json.dumps(config))
        (tmp_path / "generation_config.json").write_text(json.dumps(generation or {}))
        spec = ModelSpec(model=str(tmp_path), options=options, context_size=context_size)
        return resolve(spec, engine)

    return read


def test_every_generation_setting_has_a_place():
    from transformers import GenerationConfig

    known = {
        *(*GenerationRules.__struct_fields__, *generation_config.SAMPLING_KEYS),
        *("do_sample", "bos_token_id", "decoder_start_token_id", *generation_config.REPLACED),
        *(*generation_config.UNSUPPORTED, *generation_config.UNSUPPORTED_IN_SAMPLING),
    }
    assert vars(GenerationConfig()).keys() == known | set(SAME_TOKENS.split())


def test_every_lora_setting_has_a_place():
    from peft import LoraConfig

    read = {"peft_type", "base_model_name_or_path", "revision", "init_lora_weights", "bias"}
    read |= {"lora_alpha", "alpha_pattern", "use_rslora", *lora.NEED_PEFT, *lora.REFUSED}
    names = {field.name for field in dataclasses.fields(LoraConfig)}
    assert names == read | set(ONLY_FOR_TRAINING_OR_IN_THE_WEIGHTS.split())


@pytest.mark.long
def test_the_families_without_a_window_are_transformers_own():
    from transformers import CONFIG_MAPPING
    from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES as causal

    def has_no_window(config_class):
        sources = Path(inspect.getfile(config_class)).parent.glob("*.py")
        return "rope_parameters" in config_class.__dataclass_fields__ and not any(
            "sliding_window" in path.read_text() for path in sources
        )

    names = [name for name in CONFIG_MAPPING if name in causal or name.endswith("_text")]
    assert {name for name in names if has_no_window(CONFIG_MAPPING[name])} == {
        *FAMILIES_WITHOUT_WINDOW
    }


@pytest.mark.parametrize(
    ("engine", "generation"),
    [
        ("transformers", {"guidance_scale": 2.0}),
        ("transformers", {"eta_cutoff": 0.1, "do_sample": True}),
        ("transformers", {"bad_words_ids": ["word"]}),
        ("transformers", {"suppress_tokens": [-1]}),
        ("vllm", {"forced_eos_token_id": 2}),
        ("trtllm", {"no_repeat_ngram_size": 2}),
    ],
)
def test_what_cannot_apply_fails_the_load_by_name(configure, engine, generation):
    with pytest.raises(LoadError, match=f"{next(iter(generation))}.*sampling_defaults:false"):
        configure(generation, engine)
    assert not configure(generation, engine, ("sampling_defaults:false",)).generation_rules.in_force
    configure(generation, engine, ("task:embed",))


def test_neutral_values_are_no_rules_and_a_search_is_named(configure, caplog):
    neutral = {"min_length": 0, "bad_words_ids": None, "eta_cutoff": 0.1, "suppress_tokens": []}
    assert not configure(neutral | {"num_beams": 4}, "trtllm").generation_rules.in_force
    assert [message.partition(":")[0] for message in caplog.messages] == [
        "ignoring the checkpoint's num_beams of 4"
    ]


def test_dynamic_rope_is_plain_within_its_window_and_refused_beyond_on_other_engines(configure):
    dynamic = {"engine": "vllm", "rope_scaling": {"type": "dynamic", "factor": 4.0}}
    assert configure(**dynamic).checkpoint.hf_config["rope_scaling"] is None
    with pytest.raises(LoadError, match="past 100 tokens vllm does not compute dynamic RoPE"):
        configure(**dynamic, context_size=200)


def test_only_a_family_without_windows_loses_its_own(configure):
    nested = configure(text_config={"model_type": "llama", "sliding_window": 8}).checkpoint
    assert nested.hf_config["text_config"] == {"model_type": "llama"}
    assert not configure(model_type="mistral", sliding_window=8).checkpoint.is_config_edited


def test_the_weight_files_are_those_that_a_load_reads(tmp_path):
    def add(name, content=None):
        (tmp_path / name).write_text(json.dumps(content))
        return [path.name for path in weight_files(tmp_path)], missing_weights(tmp_path)

    assert add("adapter_model.safetensors") == ([], "weights in safetensors or PyTorch format")
    shards = {"weight_map": {"x": "a.safetensors", "y": "b.safetensors"}}
    assert add("model.safetensors.index.json", shards)[1] == "a.safetensors"
    assert add("pytorch_model.bin") == (["pytorch_model.bin"], None)
    assert add("a.safetensors") == (["a.safetensors", "b.safetensors"], "b.safetensors")
    assert add("model.safetensors") == (["model.safetensors"], None)
    assert add("config.json", {"transformers_weights": "c.safetensors"})[1] == "c.safetensors"
    with pytest.raises(LoadError, match="inside that folder"):
        add("config.json", {"transformers_weights": "../c.safetensors"})
