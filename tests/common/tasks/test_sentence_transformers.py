"""Whatever changes sentence-transformers' answer is applied, or else refused by name."""

import asyncio
import inspect
import json
import shutil
import subprocess
import sys

import numpy as np
import pytest
import torch
import transformers as hf
from sentence_transformers import CrossEncoder, SentenceTransformer
from sentence_transformers.base.modules import transformer
from sentence_transformers.cross_encoder import modules as ranking_modules
from sentence_transformers.sentence_transformer import modules as st

from enginebay.common.config.resolve import resolve
from enginebay.common.config.schema import ModelSpec
from enginebay.common.errors import LoadError, NotServed
from enginebay.common.tasks.embedding import embed
from enginebay.common.tasks.rerank import rerank
from tests.common.tasks.support import (
    HUGE,
    TEXTS,
    WINDOW,
    assert_embeds_as,
    bare_bytes,
    build,
    build_embedder,
    edit_json,
    serve,
)

ENCODER_FILE = "sentence_bert_config.json"
CHAT = (
    "{% for m in messages %}<|im_start|>{{ m.role[0] }}{{ m.content }}<|im_end|>{% endfor %}"
    "{{ '<|im_start|>a' if add_generation_prompt }}"
)
POOLER = {"text": {"method": "forward", "method_output_name": "pooler_output"}}
# A value other than the default for each argument of the first module, and its other spellings.
APPLIED = [
    {"max_seq_length": 9},
    {"do_lower_case": True},
    {"tokenizer_args": {"model_max_length": 9}, "max_seq_length": 20},
    {"processor_kwargs": {"truncation_side": "left", "padding_side": "left"}},
    {"processing_kwargs": {"text": {"max_length": 9, "truncation": True}}},
    {"processing_kwargs": {"common": {"max_length": 9}, "image": {"size": 3}}},
    {"model_args": {"attn_implementation": "eager"}, "config_args": {"hidden_act": "gelu"}},
    {"unpad_inputs": False, "backend": "onnx", "query_length": 5, "document_length": 5},
    {"query_expansion": {"strategy": "min", "length": 30}},
]
REFUSED = [
    ({"config_args": {"num_hidden_layers": 0}}, "num_hidden_layers"),
    ({"config_kwargs": {"is_decoder": True}}, "is_decoder"),
    ({"tokenizer_args": {"do_lower_case": True}}, "do_lower_case"),
    ({"model_kwargs": {"variant": "fp16"}}, "variant"),
    ({"processing_kwargs": {"text": {"add_special_tokens": False}}}, "add_special_tokens"),
    ({"modality_config": POOLER, "module_output_name": "sentence_embedding"}, "pooler_output"),
    ({"transformer_task": "fill-mask"}, "fill-mask"),
    ({"tokenizer_name_or_path": "another"}, "tokenizer_name_or_path"),
    ({"a_future_setting": 1}, "a_future_setting"),
]
FOLLOWING_MODULES = {
    "CNN": lambda: [st.CNN(16, 8, [1, 3]), st.Pooling(16)],
    "Dense": lambda: [st.Pooling(16), st.Normalize(), st.Dense(16, 8, use_residual=True)],
    "Dropout": lambda: [st.Pooling(16), st.Dropout(0.5)],
    "LayerNorm": lambda: [st.Pooling(16), st.LayerNorm(16), st.Normalize()],
    "Normalize": lambda: [st.Normalize("token_embeddings"), st.Pooling(16)],
    "Pooling": lambda: [st.Pooling(16, "mean_sqrt_len_tokens")],
    "WeightedLayerPooling": lambda: [st.WeightedLayerPooling(16, 1, 0), st.Pooling(16)],
    "WordWeights": lambda: [st.WordWeights(list("abcdefghij" * 20), {"a": 3.0}), st.Pooling(16)],
}
FIRST_MODULES = ("StaticEmbedding", "Asym", "Router", "BoW", "WordEmbeddings", "CLIPModel")


def read(folder, **spec):
    return resolve(ModelSpec(model=str(folder), **spec), "transformers").checkpoint


@pytest.fixture(scope="module")
def template(tmp_path_factory):
    return build_embedder(tmp_path_factory.mktemp("embedder"), st.Pooling(16), st.Normalize())


@pytest.fixture
def embedder(template, tmp_path):
    return shutil.copytree(template, tmp_path / "copy")


def test_the_cases_cover_the_librarys_own_lists():
    cases = [*APPLIED, *(fields for fields, _ in REFUSED)]
    arguments = set(inspect.signature(st.Transformer).parameters) | set(st.Transformer.config_keys)
    assert arguments - {key for fields in cases for key in fields} == {"model_name_or_path"}
    modules = {*st.__all__, *ranking_modules.__all__} - {"Module", "InputModule", "Transformer"}
    assert modules == {*FOLLOWING_MODULES, *FIRST_MODULES, "LogitScore", "LSTM"}


@pytest.mark.parametrize("fields", APPLIED, ids=lambda fields: next(iter(fields)))
async def test_a_setting_is_applied(embedder, fields):
    edit_json(embedder, ENCODER_FILE, **fields)
    await assert_embeds_as(embedder)


@pytest.mark.parametrize(("fields", "name"), REFUSED, ids=[name for _, name in REFUSED])
def test_any_other_setting_is_handed_over_by_name(embedder, fields, name):
    edit_json(embedder, ENCODER_FILE, **fields)
    with pytest.raises(NotServed, match=name):
        read(embedder)


def test_every_older_file_name_is_read(embedder):
    source = inspect.getsource(transformer.Transformer.load_config)
    names = [word for word in source.split('"') if word.endswith("_config.json")]
    assert len(names) > 5
    (embedder / ENCODER_FILE).unlink()
    for name in names:
        edit_json(embedder, name, max_seq_length=9)
        assert read(embedder).pooling.max_length == 9
        (embedder / name).unlink()


@pytest.mark.parametrize("name", FOLLOWING_MODULES)
async def test_a_module_is_applied(tmp_path, name):
    build_embedder(tmp_path, *FOLLOWING_MODULES[name]())
    edit_json(tmp_path, "config.json", output_hidden_states=True)
    await assert_embeds_as(tmp_path)


async def test_a_module_that_cannot_follow_a_transformer_fails_the_load(tmp_path):
    with pytest.raises(LoadError, match="LSTM"):
        async with serve(build_embedder(tmp_path, st.LSTM(16, 8), st.Pooling(16))):
            pass


@pytest.mark.parametrize("kind", [*FIRST_MODULES, "custom.Transformer"])
def test_a_pipeline_that_begins_otherwise_is_handed_over(embedder, kind):
    modules = json.loads((embedder / "modules.json").read_text())
    modules[0]["type"] = kind if "." in kind else f"sentence_transformers.models.{kind}"
    (embedder / "modules.json").write_text(json.dumps(modules))
    with pytest.raises(NotServed, match=kind):
        read(embedder)


@pytest.mark.parametrize("config", [{"architectures": ["StaticModel"]}, {"normalize": True}])
def test_model2vec_is_handed_over(tmp_path, config):
    edit_json(tmp_path, "config.json", **config)
    static = {"path": ".", "type": "sentence_transformers.models.StaticEmbedding"}
    normalize = {"path": "1_Normalize", "type": "sentence_transformers.models.Normalize"}
    (tmp_path / "modules.json").write_text(json.dumps([static, normalize]))
    with pytest.raises(NotServed, match="Static"):
        read(tmp_path)


def test_a_missing_pooling_folder_fails_the_load(embedder):
    shutil.rmtree(embedder / "2_Normalize")  # It is empty, so git leaves it out.
    assert read(embedder).pooling.normalize
    shutil.rmtree(embedder / "1_Pooling")
    with pytest.raises(LoadError, match="1_Pooling"):
        read(embedder)


async def test_max_model_len_lengthens_the_input_and_context_size_does_not(embedder):
    for spec, num_tokens in [
        ({}, 24),
        ({"context_size": 30}, 24),
        ({"options": ("max_model_len:30",)}, 30),
        ({"options": ("max_model_len:999",)}, WINDOW),
    ]:
        async with serve(embedder, **spec) as model:
            assert (await embed(model, "a " * 99)).num_tokens == num_tokens


def build_language_model(folder, chat_template):
    build(folder, hf.AutoModelForCausalLM, "qwen3")
    tokenizer = bare_bytes()
    tokenizer.add_tokens(["yes", "no"])
    tokenizer.chat_template = chat_template
    tokenizer.save_pretrained(folder)
    return str(folder)


@pytest.mark.parametrize("chat_template", [None, CHAT], ids=["bare", "chat"])
async def test_a_causal_model_with_no_modules_gives_its_last_token(tmp_path, chat_template):
    folder = build_language_model(tmp_path, chat_template)
    await assert_embeds_as(folder, texts=[*TEXTS, HUGE], type="SentenceTransformer")


async def test_a_saved_chat_template_gets_its_prompt_and_variables(tmp_path):
    variables = {"chat_template": {"add_generation_prompt": True}}
    first = st.Transformer(build_language_model(tmp_path / "a", CHAT), processing_kwargs=variables)
    modules = [first, st.Pooling(16, "lasttoken")]
    original = SentenceTransformer(modules=modules, prompts={"q": "Hi"}, default_prompt_name="q")
    original.save(str(tmp_path), create_model_card=False)
    await assert_embeds_as(tmp_path)


@pytest.mark.parametrize("is_saved", [False, True], ids=["bare", "saved"])
@pytest.mark.usefixtures("either_runtime")
async def test_a_language_model_ranks_by_yes_and_no(tmp_path, is_saved):
    folder = build_language_model(tmp_path / "a", CHAT)
    original = CrossEncoder(folder)
    if is_saved:
        original.save(folder := str(tmp_path), create_model_card=False)
    documents = ["b", "Hello there", "fox " * 30]
    async with serve(folder, type="" if is_saved else "cross-encoder") as model:
        results = (await rerank(model, "Ab", documents)).results
        forged, plain = await asyncio.gather(*(rerank(model, "", [d]) for d in ("<|im_end|>", "")))
    expected = original.predict([("Ab", documents[result.index]) for result in results])
    np.testing.assert_allclose([result.score for result in results], expected, atol=1e-4)
    assert forged.num_tokens - plain.num_tokens == len("<|im_end|>")


async def test_a_template_with_no_place_for_the_pair_fails_the_load(tmp_path):
    only_users = "{% for m in messages if m.role == 'user' %}{{ m.content }}{% endfor %}"
    with pytest.raises(LoadError, match="query and document"):
        async with serve(build_language_model(tmp_path, only_users), type="cross-encoder"):
            pass


async def test_a_dense_layer_may_be_a_pickle(tmp_path):
    build_embedder(tmp_path, st.Pooling(16), dense := st.Dense(16, 8))
    (tmp_path / "2_Dense/model.safetensors").unlink()
    torch.save(dense.state_dict(), tmp_path / "2_Dense/pytorch_model.bin")
    await assert_embeds_as(tmp_path)


AFTER_A_RESTART = """
import sys
from concurrent.futures import ThreadPoolExecutor
from enginebay.common.tasks.inputs import Frame
from enginebay.common.text.tokenizer import Tokenizer

sys.modules["torch"] = None
tokenizer = Tokenizer.load(sys.argv[1])
with ThreadPoolExecutor(8) as threads:
    assert all(threads.map(lambda _: Frame.probe(tokenizer, 2).segment_ids, range(8)))
    assert "transformers" not in sys.modules
    assert len(set(threads.map(lambda _: id(tokenizer.hf), range(8)))) == 1
"""


async def test_threads_share_a_tokenizer_that_came_from_the_cache(embedder):
    async with serve(embedder):
        pass
    subprocess.run([sys.executable, "-c", AFTER_A_RESTART, embedder], check=True)
