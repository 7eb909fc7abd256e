import json

import pytest

from enginebay.common.config.resolve import resolve
from enginebay.common.config.schema import ModelSpec
from enginebay.common.errors import LoadError

POOLED = {
    "modules.json": [
        {"type": "sentence_transformers.models.Transformer", "path": ""},
        {"type": "sentence_transformers.models.Pooling", "path": "1_Pooling"},
    ],
    "1_Pooling/config.json": {"pooling_mode": "lasttoken"},
}


def task_of(folder, architecture, type="", files=None, **config):
    files = {"config.json": {"architectures": [architecture], **config}} | (files or {})
    for name, content in files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(json.dumps(content))
    return resolve(ModelSpec(model=str(folder), type=type), "transformers").checkpoint.task


@pytest.mark.parametrize(
    ("architecture", "type", "task"),
    [
        ("LlamaForCausalLM", "", "generate"),
        ("GPT2LMHeadModel", "", "generate"),
        ("LlavaForConditionalGeneration", "", "generate"),
        ("MarianMTModel", "", "generate"),
        ("EncoderDecoderModel", "", "generate"),
        ("BartModel", "AutoModelForSeq2SeqLM", "generate"),
        ("T5EncoderModel", "", "embed"),
        ("BertModel", "", "embed"),
        ("BertForMaskedLM", "", "embed"),
        ("ElectraForPreTraining", "", "embed"),
        ("BertForSequenceClassification", "", "rerank"),
        ("BertForTokenClassification", "", "classify_tokens"),
        ("BertModel", "something else", "embed"),
        ("LlamaForCausalLM", "AutoModel", "embed"),
        ("LlamaForCausalLM", "SentenceTransformer", "embed"),
        ("LlamaModel", "AutoModelForCausalLM", "generate"),
        ("MambaModel", "Mamba", "generate"),
        ("BertModel", "TokenClassification", "classify_tokens"),
        ("BertModel", "cross-encoder", "rerank"),
    ],
)
def test_the_type_decides_and_else_the_architecture(tmp_path, architecture, type, task):
    assert task_of(tmp_path, architecture, type) == task


def test_a_decoder_with_a_pooling_module_embeds(tmp_path):
    assert task_of(tmp_path, "Qwen3ForCausalLM", files=POOLED) == "embed"


def test_a_chat_model_named_like_an_encoder_generates(tmp_path):
    assert task_of(tmp_path, "ChatGLMModel", auto_map={"AutoModelForCausalLM": "a.B"}) == "generate"


@pytest.mark.parametrize(
    ("name", "kind"),
    [
        ("OVModelForCausalLM", "OpenVINO"),
        ("OVModelForFeatureExtraction", "OpenVINO"),
        ("MusicgenForConditionalGeneration", "music"),
        ("DiaForConditionalGeneration", "speech"),
        ("OuteTTS", "speech"),
        ("colbert", "late-interaction"),
        ("HF_ColBERT", "late-interaction"),
    ],
)
def test_other_backends_models_are_refused_by_type_or_architecture(tmp_path, name, kind):
    for architecture, type in [("BertModel", name), (name, "")]:
        with pytest.raises(LoadError, match=f"does not serve {kind} models"):
            task_of(tmp_path, architecture, type)


def test_a_sparse_encoder_is_refused(tmp_path):
    files = {"config_sentence_transformers.json": {"model_type": "SparseEncoder"}}
    with pytest.raises(LoadError, match="sparse"):
        task_of(tmp_path, "BertModel", files=files)
