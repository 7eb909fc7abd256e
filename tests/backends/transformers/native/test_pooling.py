"""Each family that pools gives transformers' output, and the same bits in any batch."""

import logging
import random

import numpy as np
import pytest
import torch
import transformers as hf
from safetensors.torch import load_file, save_file

from enginebay.backends.transformers import runtimes
from enginebay.backends.transformers.loop.arguments import read_arguments
from enginebay.backends.transformers.verify import verify
from enginebay.common.config.resolve import resolve
from enginebay.common.config.schema import ModelSpec
from enginebay.common.engine import Feature, PoolRequest
from tests.tiny_models import build_text_model, edit_json

PAD, VOCAB_SIZE = 1, 71
ODD = {
    **{"vocab_size": VOCAB_SIZE, "hidden_size": 42, "intermediate_size": 53, "pad_token_id": PAD},
    **{"num_hidden_layers": 3, "num_attention_heads": 3, "max_position_embeddings": 302},
}
DECODER = {"num_key_value_heads": 1, "head_dim": 10}
WINDOWED = {"sliding_window": 15, "layer_types": ["sliding_attention"] * 2 + ["full_attention"]}
MODERN = {"local_attention": 15, "bos_token_id": 0, "eos_token_id": 0}
MODERN |= {"cls_token_id": 0, "sep_token_id": 0}
BIASES = dict.fromkeys(("norm_bias", "attention_bias", "mlp_bias", "classifier_bias"), True)
OUTPUTS = {
    "embed": (hf.AutoModel, Feature.EMBED_TOKENS),
    "rerank": (hf.AutoModelForSequenceClassification, Feature.RERANK),
    "classify_tokens": (hf.AutoModelForTokenClassification, Feature.CLASSIFY_TOKENS),
}
CASES = [
    *((family, task, {}) for family in ("bert", "xlm-roberta") for task in OUTPUTS),
    ("roberta", "embed", {"type_vocab_size": 1, "hidden_act": "gelu_new"}),
    ("camembert", "rerank", {}),
    *(("modernbert", task, MODERN) for task in OUTPUTS),
    ("modernbert", "rerank", MODERN | BIASES | {"classifier_pooling": "mean"}),
    ("nomic_bert", "embed", {}),
    *(("qwen3", task, DECODER) for task in OUTPUTS),
    ("mistral", "embed", DECODER | {"sliding_window": 15, "is_causal": False}),
    ("gemma3_text", "embed", DECODER | WINDOWED | {"use_bidirectional_attention": True}),
]


@pytest.fixture(autouse=True)
def verify_here(monkeypatch):
    monkeypatch.setattr(runtimes, "verify_apart", verify)


def build(folder, family="bert", auto_class=hf.AutoModel, **fields):
    torch.manual_seed(0)
    model = auto_class.from_config(hf.AutoConfig.for_model(family, **ODD | fields)).eval()
    for parameter in model.parameters():  # Biases and norms begin as zeros and ones.
        parameter.data += 0.2 * torch.randn_like(parameter)
    model.save_pretrained(folder)
    return model


def load(folder, *options, **engine_args):
    spec = ModelSpec(model=str(folder), options=options, engine_args=engine_args)
    config = resolve(spec, "transformers")
    return runtimes.load_pooler(config, read_arguments(config))


def requests_for(output, model):
    """Lengths on both sides of a page and of attention's segments. Some end in padding."""
    rng, has_segments = random.Random(0), getattr(model.config, "type_vocab_size", 0) > 1
    texts = [rng.choices(range(VOCAB_SIZE), k=n) for n in (1, 2, 16, 17, 45, 290)]
    texts[3][-2:] = PAD, PAD
    return [
        PoolRequest(
            output=output,
            token_ids=ids,
            segment_ids=sorted(rng.choices((0, 1), k=len(ids))) if has_segments else None,
        )
        for ids in texts
    ]


@torch.no_grad()
def assert_matches(pooler, model, output):
    assert pooler.runtime == "compiled"
    requests = requests_for(output, model)
    together = pooler.forward(requests)
    assert pooler.forward(requests[::-1])[::-1] == together
    for request, result in zip(requests, together, strict=True):
        assert pooler.forward([request]) == [result]
        inputs = {"input_ids": request.token_ids, "token_type_ids": request.segment_ids}
        expected = model(**{name: torch.tensor([ids]) for name, ids in inputs.items() if ids})[0][0]
        np.testing.assert_allclose(result.to_numpy(), expected, atol=3e-4, rtol=1e-3)


@pytest.mark.parametrize(("family", "task", "fields"), CASES, ids=[f"{f}-{t}" for f, t, _ in CASES])
def test_a_family_gives_transformers_output(tmp_path, family, task, fields):
    auto_class, output = OUTPUTS[task]
    build(tmp_path, family, auto_class, num_labels=3, **fields)
    assert_matches(load(tmp_path), auto_class.from_pretrained(tmp_path), output)


@pytest.mark.parametrize("family", ["lfm2", "qwen3_moe"])
def test_recurrent_layers_and_experts_pool_too(tmp_path, family):
    folder = build_text_model(tmp_path, family)
    edit_json(tmp_path / "config.json", max_position_embeddings=302)
    assert_matches(
        load(folder, "task:embed"), hf.AutoModel.from_pretrained(folder), Feature.EMBED_TOKENS
    )


def test_the_first_bert_checkpoints_have_a_head_and_tensorflows_names(tmp_path):
    model = build(tmp_path, auto_class=hf.AutoModelForMaskedLM)
    path = tmp_path / "model.safetensors"
    weights = {
        name.replace("Norm.weight", "Norm.gamma").replace("Norm.bias", "Norm.beta"): tensor.clone()
        for name, tensor in load_file(path).items()
    }
    save_file(weights, path, {"format": "pt"})
    assert_matches(load(tmp_path), model.bert, Feature.EMBED_TOKENS)


def test_an_input_far_longer_than_a_batch(tmp_path):
    model = build(tmp_path)
    pooler = load(tmp_path, max_num_batched_tokens=8)
    request = requests_for(Feature.EMBED, model)[-1]
    assert (
        pooler.forward([request]) == pooler.forward([request]) == load(tmp_path).forward([request])
    )


@pytest.mark.parametrize(
    ("family", "fields", "reason"),
    [
        ("mpnet", {}, "mpnet"),
        ("bert", {"hidden_act": "relu"}, "its activation is relu"),
        ("bert", {"is_decoder": True}, "does not give the model's own output"),
    ],
)
def test_what_the_step_lacks_runs_on_torch(tmp_path, caplog, family, fields, reason):
    build(tmp_path, family, **fields)
    with caplog.at_level(logging.INFO):
        assert load(tmp_path).runtime == "padded"
    (line,) = (line for line in caplog.messages if "runs on torch" in line)
    assert reason in line
