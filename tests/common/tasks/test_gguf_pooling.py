"""GGUF embedders and rerankers. tests/llama_cpp has those that llama.cpp's converter made."""

import gguf
import numpy as np
import pytest
import torch
import transformers as hf

from enginebay.common.errors import NotServed
from enginebay.common.tasks.embedding import embed
from enginebay.common.tasks.rerank import rerank
from tests.common.tasks.support import ENCODER, WINDOW, serve
from tests.gguf_files import byte_vocabulary, write_gguf

KEYS = {"block_count": 1, "context_length": WINDOW, "embedding_length": 16}
KEYS |= {"feed_forward_length": 32, "attention.head_count": 2}
QWEN3 = {"num_key_value_heads": 2, "head_dim": 8, "tie_word_embeddings": True}
QWEN3_KEYS = {"attention.layer_norm_rms_epsilon": 1e-6, "pooling_type": 4}


def build(auto_class, family, **fields):
    torch.manual_seed(0)
    return auto_class.from_config(hf.AutoConfig.for_model(family, **ENCODER | fields)).eval()


def write(path, model, keys, metadata=None, **more):
    family = model.config.model_type
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH[family.upper()], 1)
    tensors = {
        renamed: parameter.detach().numpy()
        for name, parameter in model.named_parameters()
        if (renamed := names.get_name(name, (".weight", ".bias")))
    }
    keys = {f"{family}.{key}": value for key, value in (KEYS | keys).items()}
    vocabulary = byte_vocabulary(ENCODER["vocab_size"])
    return write_gguf(path / "a.gguf", family, keys | vocabulary | (metadata or {}), tensors | more)


@pytest.mark.parametrize(("pooling_type", "rows"), [(1, slice(None)), (2, slice(1))])
async def test_the_header_says_how_to_pool(tmp_path, pooling_type, rows):
    original = build(hf.AutoModel, "bert")
    keys = {"attention.layer_norm_epsilon": 1e-12, "pooling_type": pooling_type}
    async with serve(write(tmp_path, original, keys)) as model:
        vector = (await embed(model, [5, 6, 7])).vectors.to_numpy()
    expected = original(torch.tensor([[5, 6, 7]]))[0][0, rows].mean(0).detach()
    np.testing.assert_allclose(vector, expected / expected.norm(), atol=1e-5)


async def test_a_decoder_ranks_by_yes_and_no_after_its_template(tmp_path):
    original = build(hf.AutoModelForCausalLM, "qwen3", **QWEN3)
    head = {"cls.output.weight": original.lm_head.weight[[7, 9]].detach().numpy()}
    template = {"tokenizer.chat_template.rerank": "{{Q{query}\nD{document}<|im_end|>\n"}
    async with serve(write(tmp_path, original, QWEN3_KEYS, template, **head)) as model:
        (result,) = (await rerank(model, "{document}", ["b"])).results
        token_ids = model.tokenizer.encode("{{Q{document}\nDb<|im_end|>\n")
    logits = original(torch.tensor([token_ids])).logits[0, -1, [7, 9]]
    assert result.score == pytest.approx(logits.softmax(0)[0].item(), abs=1e-5)


async def test_a_reranker_without_its_classifier_is_handed_over(tmp_path):
    original = build(hf.AutoModelForCausalLM, "qwen3", **QWEN3)
    with pytest.raises(NotServed, match="no classifier"):
        async with serve(write(tmp_path, original, QWEN3_KEYS)):
            pass
