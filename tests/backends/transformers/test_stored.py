"""A torch model on the store's matrices is transformers' own, with no weight in float32."""

import pytest
import torch
import transformers as hf
from peft import LoraConfig, get_peft_model

from enginebay.backends.transformers.hf.load.decoder import generation_class
from enginebay.backends.transformers.hf.peft_adapters import PeftAdapters
from enginebay.backends.transformers.hf.stored.load import choose_kernels, load_stored
from enginebay.backends.transformers.hf.stored.weight import StoredWeight
from enginebay.backends.transformers.loop.arguments import Arguments
from enginebay.common.config.resolve import resolve
from enginebay.common.config.schema import LoraAdapter, ModelSpec
from tests.backends.transformers.helpers import random_prompt, reference_model
from tests.tiny_encoder_decoders import build_encoder_decoder

IDS = torch.tensor([random_prompt(20)])


def load(folder, **settings):
    engine_args = {"device": "cpu", "dtype": "float32"} | settings
    config = resolve(ModelSpec(model=folder, engine_args=engine_args), "transformers")
    return load_stored(generation_class(config), config, choose_kernels(config, Arguments()))


def widened(model):
    """The matrices that are in float32."""
    return {
        name.split(".", 3)[-1]
        for name, each in model.named_parameters()
        if each.ndim > 1 and not (isinstance(each, StoredWeight) and each.dense is None)
    }


@pytest.mark.parametrize(
    ("model_type", "expected"),
    [
        ("gemma2", set()),
        ("mixtral", {"mlp.gate.weight"}),
        ("granitemoe", {"block_sparse_moe.router.weight"}),
        (
            "gpt_oss",
            {"mlp.router.weight", "mlp.experts.gate_up_proj_bias", "mlp.experts.down_proj_bias"},
        ),
        # It multiplies by one layer's weight without calling the layer.
        ("mamba", {"mixer.A_log", "mixer.conv1d.weight", "mixer.dt_proj.weight"}),
    ],
)
@torch.inference_mode()
def test_a_decoder(tiny, model_type, expected):
    folder = tiny(model_type, torch.bfloat16)
    model, reference = load(folder), reference_model(folder)
    torch.testing.assert_close(model(IDS).logits, reference(IDS).logits, atol=1e-3, rtol=0)
    assert widened(model) == expected


@torch.inference_mode()
def test_an_encoder_decoder_with_shared_tables_is_quantized(tmp_path):
    folder = build_encoder_decoder(tmp_path, "t5", overrides={"initializer_factor": 1.0})
    model = load(folder, quantization="int8")
    inputs = {"input_ids": IDS, "decoder_input_ids": IDS[:, :4]}
    expected = reference_model(folder, hf.AutoModelForSeq2SeqLM)(**inputs).logits
    assert 0 < (model(**inputs).logits - expected).norm() < 0.02 * expected.norm()
    assert not widened(model)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("fields", [{"use_dora": True}, {"modules_to_save": ["embed_tokens"]}])
def test_pefts_own_layers_can_read_and_copy_the_weights(tiny, tmp_path, fields):
    base = tiny("llama", torch.bfloat16)
    tuned = get_peft_model(
        reference_model(base), LoraConfig(target_modules=["q_proj", "lm_head"], **fields)
    )
    for parameter in tuned.parameters():
        parameter.data += 0.2 * parameter.requires_grad * torch.randn_like(parameter)
    tuned.save_pretrained(tmp_path)
    adapters = PeftAdapters(model := load(base), [LoraAdapter("a", str(tmp_path))])
    for name, reference in (("a", tuned), (None, reference_model(base))):
        with torch.inference_mode(), adapters.only(name):
            torch.testing.assert_close(model(IDS).logits, reference(IDS).logits, atol=1e-3, rtol=0)
    assert "mlp.up_proj.weight" not in widened(model)
