import re

import gguf
import numpy as np
import pytest
from huggingface_hub import constants

from enginebay.common.config.resolve import resolve
from enginebay.common.config.schema import LoraAdapter, ModelSpec
from enginebay.common.errors import HubUnavailable, LoadError, NotServed
from tests.gguf_files import why_not_served, write_gguf, write_llama


def read(model, engine="transformers", weights=True, **fields):
    return resolve(ModelSpec(model=str(model), **fields), engine, weights=weights).checkpoint


def test_a_file_resolves_by_its_first_bytes(tmp_path):
    keys = {"tokenizer.ggml.eot_token_id": 7, "general.sampling.temp": 0.6}
    checkpoint = read(file := write_llama(tmp_path / "model.bin", keys))
    assert (checkpoint.path, checkpoint.task, checkpoint.window) == (str(file), "generate", 512)
    assert checkpoint.eos_token_ids == (256, 7)
    assert checkpoint.generation_config == {"temperature": 0.6}
    assert why_not_served(file) is None


def test_the_headers_suppressed_tokens_are_a_rule(tmp_path):
    file = write_llama(tmp_path / "model.gguf", {"tokenizer.ggml.suppress_tokens": [5, 999]})
    rules = resolve(ModelSpec(model=str(file)), "transformers").generation_rules
    assert list(rules.suppress_tokens) == [5]


def test_the_header_gives_the_pooling(tmp_path):
    checkpoint = read(write_llama(tmp_path / "model.gguf", {"llama.pooling_type": 2}))
    assert (checkpoint.task, checkpoint.pooling.mode) == ("embed", "cls")
    assert checkpoint.pooling.normalize


def test_rope_settings_apply_to_a_file(tmp_path):
    file = write_llama(tmp_path / "model.gguf")
    checkpoint = read(file, fields={"rope_scaling": "yarn", "rope_freq_scale": 0.25})
    assert (checkpoint.window, checkpoint.hf_config["rope_parameters"]["factor"]) == (2048, 4)


def test_a_folder_gives_its_one_model(tmp_path):
    first = write_llama(tmp_path / "model.gguf", split_max_tensors=10)
    write_gguf(tmp_path / "mmproj.gguf", "clip")
    (tmp_path / "config.json").write_text('{"model_type": "llama"}')
    assert read(tmp_path).path == str(first)
    write_llama(tmp_path / "other.gguf")
    with pytest.raises(LoadError, match=r"several GGUF models \(model-00001.*other\.gguf"):
        read(tmp_path)
    (tmp_path / "model.safetensors").touch()
    assert read(tmp_path).path == str(tmp_path)


def test_a_missing_or_empty_file_is_not_looked_up_on_the_hub(tmp_path):
    with pytest.raises(LoadError, match=rf"{tmp_path}/model\.gguf does not exist"):
        read("model.gguf", models_dir=str(tmp_path))
    (tmp_path / "model.gguf").touch()
    with pytest.raises(LoadError, match="is not a GGUF file"):
        read("model.gguf", models_dir=str(tmp_path))


@pytest.mark.parametrize("weights", [True, False])
def test_a_hub_id_names_a_file_by_its_type(tmp_path, monkeypatch, weights):
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    repo, commit = tmp_path / "models--org--name", "0" * 40
    (folder := repo / "snapshots" / commit / "Q8_0").mkdir(parents=True)
    (repo / "refs").mkdir()
    (repo / "refs" / "main").write_text(commit)
    split = write_llama(folder / "name-Q8_0.gguf", split_max_tensors=10)
    half, _ = (write_llama(folder.parent / f"name.{kind}.gguf") for kind in ("f16", "BF16"))
    write_gguf(folder.parent / "mmproj-F16.gguf", "clip")
    assert read("org/name:Q8_0", weights=weights).path == str(split)
    assert read("hf://org/name:F16", weights=weights).path == str(half)
    with pytest.raises(HubUnavailable if not weights else LoadError, match="Q4_0"):
        read("org/name:Q4_0", weights=weights)


def test_other_engines_and_adapters_are_refused(tmp_path):
    file = write_llama(tmp_path / "model.gguf")
    with pytest.raises(NotServed, match="only on the embedded engine"):
        read(file, "vllm")
    with pytest.raises(NotServed, match="GGUF LoRA"):
        read(file, adapters=(LoraAdapter("a", str(write_gguf(tmp_path / "a.gguf", "llama"))),))


@pytest.mark.parametrize(
    ("metadata", "tensors", "named"),
    [
        ({"general.architecture": "rwkv7"}, {}, "architecture 'rwkv7'"),
        ({"general.type": "adapter"}, {}, "LoRA"),
        ({"llama.attention.clamp_kqv": 8.0}, {}, "key 'llama.attention.clamp_kqv'"),
        ({"llama.attention.causal": False}, {}, "key 'llama.attention.causal'"),
        ({"prism.hadamard.version": 1}, {}, "key 'prism.hadamard.version'"),
        ({"llama.feed_forward_length": [96, 64]}, {}, "feed_forward_length is [96, 64]"),
        ({"llama.pooling_type": 4}, {}, "no classifier"),
        ({}, {"blk.1.attn_sinks.weight": np.ones(4)}, "tensor 'blk.1.attn_sinks.weight'"),
        ({}, {"blk.1.ffn_up.scale": np.ones(1)}, "tensor 'blk.1.ffn_up.scale'"),
        ({}, {"output.weight": (np.ones((259, 256)), "TQ1_0")}, "type 'TQ1_0'"),
    ],
)
def test_what_would_change_the_answer_is_named(tmp_path, metadata, tensors, named):
    file = write_llama(tmp_path / "model.gguf", metadata, tensors)
    assert named in why_not_served(file)
    with pytest.raises(NotServed, match=re.escape(named)):
        read(file)


def test_a_type_newer_than_the_gguf_package_is_named(tmp_path, monkeypatch):
    file = write_llama(
        tmp_path / "m.gguf", {}, {"blk.0.ffn_up.weight": (np.ones((96, 64)), "Q4_0")}
    )
    monkeypatch.delitem(gguf.GGML_QUANT_SIZES, gguf.GGMLQuantizationType.Q4_0)
    assert "'type 2'" in why_not_served(file)


def test_a_prediction_head_is_left_out(tmp_path):
    keys = {"llama.block_count": 3, "llama.nextn_predict_layers": 1}
    head = {"blk.2.nextn.eh_proj.weight": (np.ones((2, 256)), "TQ1_0")}
    assert read(write_llama(tmp_path / "m.gguf", keys, head)).hf_config["num_hidden_layers"] == 2


@pytest.mark.parametrize(
    "metadata",
    [
        {"llama.block_count": 10**9},
        {"llama.embedding_length": None},
        {"llama.context_length": "long"},
        {"llama.attention.head_count": 0},
        {"llama.attention.head_count_kv": 3},
        {"llama.rope.dimension_count": 18},
        {"llama.rope.freq_base": float("nan")},
        {"llama.expert_used_count": 3, "llama.expert_count": 2},
    ],
)
def test_an_impossible_key_is_named_with_its_file(tmp_path, metadata):
    with pytest.raises(LoadError, match=rf"model\.gguf is damaged: .*{next(iter(metadata))}"):
        read(write_llama(tmp_path / "model.gguf", metadata))


def test_a_token_past_the_embeddings_is_never_used(tmp_path):
    file = write_llama(tmp_path / "a.gguf", {"tokenizer.ggml.eot_token_id": 259})
    assert read(file).eos_token_ids == (256,)
    with pytest.raises(LoadError, match="no embedding"):
        read(write_llama(tmp_path / "b.gguf", {}, {"token_embd.weight": np.ones((258, 64))}))
