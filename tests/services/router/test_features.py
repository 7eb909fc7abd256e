"""The fields that smg never sends, on tiny models with the embedded engine."""

import io
import json
import re

import pytest
import torch
from PIL import Image
from smg_grpc_proto.generated import trtllm_service_pb2 as pb
from transformers import AutoModelForCausalLM

from enginebay.common.config.schema import LoraAdapter, ModelSpec
from enginebay.common.engine import Sampling
from enginebay.common.engine.disaggregation import Phase
from enginebay.services.router.request import read_request
from enginebay.services.router.service import SERVICE, add_router
from tests import tiny_models
from tests.services.router.support import generate_request, serve_here

PROMPT = list(range(40, 80))
GREEDY = {"temperature": 0}
Guide = pb.GuidedDecodingParams


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tiny_models.build_text_model(tmp_path_factory.mktemp("llama"))


@pytest.fixture
async def worker(folder):
    async with serve_here(ModelSpec(model=folder), add_router, SERVICE) as worker:
        yield worker


async def complete(stub, token_ids=PROMPT, **fields):
    request = generate_request(token_ids, **{"sampling": GREEDY, "max_tokens": 6} | fields)
    (response,) = [response async for response in stub.Generate(request)]
    return response.complete


async def test_unset_fields_get_defaults_not_zeros(worker):
    assert read_request(generate_request(PROMPT), worker[1]).sampling == Sampling()


async def test_prompt_logprobs_equal_transformers(worker, folder):
    scored = (await complete(worker[0], output={"prompt_logprobs": 2})).prompt_logprobs
    logits = AutoModelForCausalLM.from_pretrained(folder)(torch.tensor([PROMPT])).logits[0, :-1]
    expected = logits.log_softmax(-1)[range(len(logits)), PROMPT[1:]].tolist()
    assert [entry.token_id for entry in scored] == PROMPT[1:]
    assert [entry.logprob for entry in scored] == pytest.approx(expected, abs=1e-3)
    assert [entry.top_logprobs[0].token_id for entry in scored] == logits.argmax(-1).tolist()


async def test_cached_tokens(worker):
    assert [(await complete(worker[0])).cached_tokens for _ in range(2)] == [0, 32]


async def test_a_seed_repeats_and_no_seed_varies(worker):
    async def draw(**sampling):
        fields = {"sampling": sampling, "max_tokens": 30, "ignore_eos": True}
        return (await complete(worker[0], **fields)).output_token_ids

    assert await draw(seed=0) == await draw(seed=0)
    assert await draw() != await draw()


async def test_bias_bad_words_and_min_tokens(worker):
    stub, model = worker
    a, b = model.tokenizer.encode("ab")
    bias = [0.0] * tiny_models.VOCAB_SIZE
    bias[a], bias[b] = 200, 100

    async def generated(**fields):
        return (await complete(stub, embedding_bias=bias, **fields)).output_token_ids

    assert await generated() == [a] * 6
    assert await generated(bad_token_ids=[a]) == [b] * 6
    assert await generated(bad=["aaa"]) == [a, a, b, a, a, b]
    assert await generated(stop_token_ids=[a], sampling=GREEDY | {"min_tokens": 2}) == [b, b]


TAG = {"type": "structural_tag", "format": {"type": "const_string", "value": "tagged"}}


@pytest.mark.parametrize(
    ("kind", "guide", "pattern"),
    [
        (Guide.GUIDE_TYPE_JSON, "", r"(?s)\s*\{.*"),
        (Guide.GUIDE_TYPE_JSON_SCHEMA, '{"enum": [17, 23]}', r"\s*(17|23)\s*"),
        (Guide.GUIDE_TYPE_REGEX, "[xy]{4}", "[xy]{4}"),
        (Guide.GUIDE_TYPE_EBNF_GRAMMAR, 'root ::= "yes" | "no"', "yes|no"),
        (Guide.GUIDE_TYPE_STRUCTURAL_TAG, json.dumps(TAG), "tagged"),
    ],
)
async def test_each_kind_of_guide(worker, kind, guide, pattern):
    stub, model = worker
    result = await complete(
        stub, guided_decoding={"guide_type": kind, "guide": guide}, max_tokens=30
    )
    assert re.fullmatch(pattern, model.tokenizer.decode(result.output_token_ids))


async def test_embed(worker, folder):
    request = pb.EmbedRequest(request_id="e", tokenized={"input_token_ids": PROMPT})
    response = await worker[0].Embed(request)
    states = AutoModelForCausalLM.from_pretrained(folder).model(torch.tensor([PROMPT]))[0]
    assert (response.request_id, response.prompt_tokens) == ("e", len(PROMPT))
    assert list(response.embedding) == pytest.approx(states[0].mean(0).tolist(), abs=1e-3)


async def test_disaggregated_params_reach_the_seam(worker):
    context = {"first_gen_token_id": 0, "kv_cache_blocks": b"state"}
    params = {"request_type": 2, "ctx_request_id": "7", "context_phase_params": context}
    request = read_request(generate_request(PROMPT, disaggregated_params=params), worker[1])
    assert request.disaggregation == Phase(
        request_type="generation_only",
        context_request_id="7",
        first_token_ids=(0,),
        opaque_state=b"state",
    )


async def test_task_id_is_an_adapters_position(folder, tmp_path):
    paths = [tiny_models.build_lora(tmp_path / str(seed), folder, seed=seed) for seed in (0, 1)]
    adapters = (LoraAdapter("z", paths[0]), LoraAdapter("a", paths[1]))
    async with serve_here(
        ModelSpec(model=folder, adapters=adapters), add_router, SERVICE
    ) as worker:
        for position, path in enumerate(paths):
            reference = AutoModelForCausalLM.from_pretrained(path)
            expected = reference.generate(torch.tensor([PROMPT]), max_new_tokens=6)[
                0, len(PROMPT) :
            ]
            result = await complete(worker[0], lora_config={"task_id": position})
            assert result.output_token_ids == expected.tolist()


async def test_an_images_placeholder_is_expanded_once(tmp_path):
    file = io.BytesIO()
    Image.new("RGB", (32, 32), "red").save(file, "PNG")
    images = {"multimodal_input": {"image_data": [file.getvalue()]}}
    spec = ModelSpec(model=tiny_models.build_llava(tmp_path))
    async with serve_here(spec, add_router, SERVICE) as (stub, model):
        expanded = model.tokenizer.encode("<image>" * 16 + "Hi")
        as_smg_sends = await complete(stub, expanded, text="<image>Hi", **images)
        from_ids = await complete(stub, model.tokenizer.encode("<image>Hi"), **images)
    assert as_smg_sends.prompt_tokens == from_ids.prompt_tokens == len(expanded)
    assert as_smg_sends.output_token_ids == from_ids.output_token_ids
