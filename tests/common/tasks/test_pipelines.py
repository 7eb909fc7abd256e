"""Other architectures and pipelines than the conformance suite's, against the same libraries."""

import asyncio

import numpy as np
import pytest
import transformers as hf
from peft import LoraConfig, get_peft_model
from sentence_transformers import CrossEncoder, SentenceTransformer
from sentence_transformers.sentence_transformer.modules import (
    Dense,
    Normalize,
    Pooling,
    Transformer,
)

from enginebay.common.config.schema import LoraAdapter
from enginebay.common.errors import EngineError, InvalidRequest, LoadError, Overloaded, Unsupported
from enginebay.common.tasks.embedding import embed, embed_all
from enginebay.common.tasks.entities import find_entities
from enginebay.common.tasks.rerank import rerank
from tests.common.tasks.support import (
    HUGE,
    TEXTS,
    WINDOW,
    assert_embeds_as,
    build,
    build_embedder,
    edit_json,
    serve,
)

Classifier = hf.AutoModelForSequenceClassification
PIPELINE = "config_sentence_transformers.json"


@pytest.mark.parametrize(
    ("family", "modules"),
    [
        ("bert", lambda: [Pooling(16, "cls"), Normalize()]),
        ("roberta", lambda: [Pooling(16, "max")]),
        ("qwen3", lambda: [Pooling(16, "lasttoken"), Normalize()]),
        ("qwen3", lambda: [Pooling(16, "weightedmean")]),
        ("bert", lambda: [Pooling(16, ("cls", "mean"))]),
        ("t5", lambda: [Pooling(16, "mean"), Dense(16, 8), Normalize()]),
    ],
    ids=["cls", "max", "last", "weighted", "two modes", "dense"],
)
@pytest.mark.usefixtures("either_runtime")
async def test_pooling(tmp_path, family, modules):
    build_embedder(tmp_path, *modules(), family=family)
    await assert_embeds_as(tmp_path)


PROMPT = {"prompts": {"query": "find "}, "default_prompt_name": "query"}


@pytest.mark.parametrize(
    "edits",
    [
        {PIPELINE: PROMPT},
        {PIPELINE: PROMPT, "1_Pooling/config.json": {"include_prompt": False}},
        {PIPELINE: {"truncate_dim": 4}},
        {"sentence_bert_config.json": {"do_lower_case": True, "max_seq_length": 9}},
        {"tokenizer_config.json": {"truncation_side": "left"}},
    ],
    ids=["prompt", "prompt not pooled", "truncate_dim", "lower case", "cut from the left"],
)
async def test_what_a_checkpoint_says_about_its_input(tmp_path, edits):
    build_embedder(tmp_path, Pooling(16, "mean"), Normalize())
    for name, fields in edits.items():
        edit_json(tmp_path, name, **fields)
    await assert_embeds_as(tmp_path, texts=[*TEXTS, HUGE])


async def test_a_plain_checkpoint_gives_its_mean(tmp_path):
    await assert_embeds_as(build(tmp_path, hf.AutoModelForMaskedLM))


@pytest.mark.parametrize("rest", [list, lambda: [Dense(16, 8)]], ids=["alone", "before dense"])
async def test_the_pooling_option_overrules_the_checkpoint(tmp_path, rest):
    build_embedder(tmp_path, Pooling(16, "mean"), *rest())
    original = SentenceTransformer(str(tmp_path))
    original[1] = Pooling(16, "lasttoken")
    await assert_embeds_as(tmp_path, original, options=("pooling:last",))


async def test_an_adapter_is_merged_in(tmp_path):
    base = build(tmp_path / "base")
    original = SentenceTransformer(base)
    lora = LoraConfig(r=2, target_modules=["query", "value"], init_lora_weights=False)
    get_peft_model(original[0].auto_model, lora).save_pretrained(tmp_path / "lora")
    assert not np.allclose(original.encode("Ab"), SentenceTransformer(base).encode("Ab"), atol=0.01)
    await assert_embeds_as(base, original, adapters=(LoraAdapter("lora", str(tmp_path / "lora")),))


async def assert_ranks_as_cross_encoder(folder):
    original = CrossEncoder(str(folder))
    # Every way for two texts to share an odd or an even amount of room.
    texts = [("abcdefg" * 9)[:length] for length in (1, 16, 17, 18, 19, 20, 21, 36, 41, 60)]
    for limit in (WINDOW - 2, WINDOW - 3):
        original.max_seq_length = limit
        async with serve(folder, fields={"max_model_len": limit}) as model:
            for query in texts:
                results = (await rerank(model, query, texts)).results
                expected = original.predict([(query, texts[r.index]) for r in results])
                np.testing.assert_allclose([r.score for r in results], expected, atol=1e-4)


@pytest.mark.parametrize(
    ("family", "fields"),
    [
        ("bert", {}),
        ("roberta", {"sentence_transformers": {"activation_fn": "torch.nn.Tanh"}}),
        ("qwen3", {"sbert_ce_default_activation_function": "torch.nn.modules.linear.Identity"}),
    ],
)
@pytest.mark.usefixtures("either_runtime")
async def test_pairs_are_framed_cut_and_activated_as_cross_encoder_does(tmp_path, family, fields):
    await assert_ranks_as_cross_encoder(build(tmp_path, Classifier, family, num_labels=1, **fields))


async def test_a_cross_encoder_made_of_modules(tmp_path):
    head = Dense(16, 1, module_output_name="scores")
    modules = [Transformer(build(tmp_path / "base")), Pooling(16, "cls"), head]
    CrossEncoder(modules=modules).save(str(tmp_path), create_model_card=False)
    await assert_ranks_as_cross_encoder(tmp_path)


async def test_dense_layers_run_on_the_compiled_step(tmp_path):
    layers = Dense(16, 21, bias=False, activation_function=None), Dense(21, 5)
    await assert_embeds_as(build_embedder(tmp_path, Pooling(16), *layers, Normalize()))
    async with serve(tmp_path) as model:
        assert model.info.runtime == "compiled"


async def test_a_classifier_with_several_labels_does_not_rank(tmp_path):
    async with serve(build(tmp_path, Classifier, num_labels=3)) as model:
        with pytest.raises(Unsupported, match="3 labels"):
            await rerank(model, "a", ["b"] * 50)
        assert model.num_requests == 0


@pytest.mark.parametrize("family", ["bert", "roberta", "qwen3"])
@pytest.mark.parametrize(
    "labels", [["O", "B-PER", "I-PER", "I-LOC"], ["O", "S-ID", "E-ID", "e-mail"], None]
)
@pytest.mark.usefixtures("either_runtime")
async def test_entities_are_the_pipelines(tmp_path, family, labels):
    fields = {"id2label": dict(enumerate(labels))} if labels else {}
    folder = build(tmp_path, hf.AutoModelForTokenClassification, family, **fields)
    text = "Zoé  met 東 🌸 at the café"
    expected = hf.pipeline("ner", folder, aggregation_strategy="simple")(text)
    async with serve(folder) as model:
        found = await find_entities(model, text, 0)
    assert found
    assert [(e.group, e.start, e.text) for e in found] == [
        (e["entity_group"], len(text[: e["start"]].encode()), text[e["start"] : e["end"]])
        for e in expected
    ]
    assert [e.score for e in found] == pytest.approx([e["score"] for e in expected], abs=1e-4)


@pytest.mark.parametrize("task", ["rerank", "classify_tokens"])
async def test_a_missing_head_is_not_made_up(tmp_path, task):
    with pytest.raises(LoadError, match=r"lacks the weights classifier\.bias"):
        async with serve(build(tmp_path), options=(f"task:{task}",)):
            pass


async def test_a_module_with_its_own_code_needs_trust(tmp_path):
    build_embedder(tmp_path, Pooling(16), Dense(16, 8))
    path = tmp_path / "modules.json"
    path.write_text(path.read_text().replace(f"{Dense.__module__}.", "custom."))
    with pytest.raises(LoadError, match="trust_remote_code"):
        async with serve(tmp_path):
            pass


async def test_refusals(tmp_path):
    folder = build(tmp_path / "bare", family="qwen3")
    async with serve(folder, options=("max_requests:1",)) as model:
        for nothing in ("", []):
            with pytest.raises(InvalidRequest, match="send"):
                await embed(model, nothing)
        results = await asyncio.gather(embed(model, "a"), embed(model, "b"), return_exceptions=True)
        assert (results[0].num_tokens, type(results[1])) == (1, Overloaded)
        assert len(await embed_all(model, ["a"] * 200)) == 200  # A batch is one request.
    async with serve(build(tmp_path / "huge", initializer_range=1e30)) as model:
        with pytest.raises(EngineError, match="not finite"):
            await embed(model, "a")
