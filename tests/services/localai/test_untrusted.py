"""A LoadModel from beyond loopback, with no token, runs no code and reads no file but a model's."""

import json
import shutil
from types import SimpleNamespace

import pytest

from enginebay.common.config.resolve import resolve
from enginebay.services.localai import backend_pb2 as pb
from enginebay.services.localai.service.servicer import BackendServicer
from tests.checkpoints import GRANITE, fetch

REMOTE = "ipv4:192.0.2.7:40000"  # Only a text: nothing connects to it.
REFUSAL = "can run code"


@pytest.fixture
def model(tmp_path):
    shutil.copy(f"{fetch(GRANITE, weights=False)}/config.json", tmp_path)
    for name in ("model.safetensors", "pytorch_model.bin", "training_args.bin"):
        (tmp_path / name).touch()
    return tmp_path


async def load(model, engine="vllm", peer=REMOTE, token="", trusts=False, args=None, **fields):
    """LoadModel's message, from a host that stops short of the engine."""

    async def resolve_only(spec):
        resolve(spec, engine)

    host = SimpleNamespace(engine=engine, load=resolve_only, model=None)
    config = SimpleNamespace(token=token, trusts_remote_callers=trusts, router=None, encoder=None)
    context = SimpleNamespace(peer=lambda: peer, invocation_metadata=tuple)
    options = pb.ModelOptions(Model=str(model), EngineArgs=json.dumps(args or {}), **fields)
    return (await BackendServicer(host, config).LoadModel(options, context)).message


@pytest.mark.parametrize(
    "fields",
    [
        {"TrustRemoteCode": True},
        {"Options": ["--trust-remote-code"]},
        {"Options": ["worker_cls:mine.Worker"]},
        {"args": {"trust_remote_code": "yes"}},
        {"args": {"enable_custom_logit_processor": True}},
        {"args": {"logits_processors": ["mine"]}},
        {"args": {"speculative_config": {"model": "draft"}}},
        {"args": {"data_parallel_address": "elsewhere"}},
        {"args": {"attention_backend": "mine.Backend"}},
        {"args": {"mm_processor_kwargs": {"trust_remote_code": 1}}},
        {"args": {"attn_implementation": "org/kernel"}, "engine": "transformers"},
        {"LoadFormat": "pt"},
        {"Type": "DiaForConditionalGeneration"},
    ],
    ids=str,
)
async def test_a_setting_that_runs_code_is_refused(model, fields):
    message = await load(model, **fields)
    assert REFUSAL in message and "ENGINEBAY_TRUST_REMOTE_CALLERS" in message


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("2_Dense/pytorch_model.bin", {}),
        ("adapter_model.bin", {}),
        ("model.safetensors.index.json", {"weight_map": {"w": "weights.dat"}}),
        ("config.json", {"transformers_weights": "weights.dat"}),
        ("config.json", {"text_config": {"_attn_implementation": "org/kernel"}}),
    ],
)
async def test_a_checkpoint_that_runs_code_is_refused(model, name, content):
    path = model / name
    path.parent.mkdir(exist_ok=True)
    (model / "weights.dat").touch()
    path.write_text(json.dumps(json.loads(path.read_text() if path.exists() else "{}") | content))
    assert REFUSAL in await load(model)


async def test_a_pickle_behind_an_index_in_a_subfolder_is_refused(model):
    index, config = model / "sub" / "own.safetensors.index.json", model / "config.json"
    index.parent.mkdir()
    index.write_text(json.dumps({"weight_map": {"w": "weights.dat"}}))
    (model / "weights.dat").touch()
    named = {"transformers_weights": str(index.relative_to(model))}
    config.write_text(json.dumps(json.loads(config.read_text()) | named))
    assert REFUSAL in await load(model)


async def test_a_pickled_adapter_is_refused(model, tmp_path_factory):
    adapter = tmp_path_factory.mktemp("adapter")
    (adapter / "adapter_model.bin").touch()
    assert "adapter_model.bin can run code" in await load(model, LoraAdapter=str(adapter))


@pytest.mark.parametrize("key", ["chat_template", "revision"])
@pytest.mark.parametrize("name", ["{folder}/notes.txt", "../notes.txt", "{folder}/absent.txt"])
async def test_a_setting_that_reads_any_file_is_refused(model, key, name):
    (model / "notes.txt").write_text("Private")
    (model / "models").mkdir()
    path, folder = name.format(folder=model), str(model / "models")
    for fields in ({"Options": [f"{key}:{path}"]}, {"args": {key: path}}):
        message = await load(model, ModelPath=folder, **fields)
        assert key in message and "can read any file" in message


async def test_a_template_may_be_text_or_a_file_that_the_operator_vouches_for(model, monkeypatch):
    (path := model / "own.jinja").write_text("{{ messages }}")
    text = {"chat_template": path.read_text(), "revision": "refs/pr/1"}
    assert await load(model, args=text) == "Model loaded"
    assert await load(model, args={"chat_template": str(path)}, token="sesame") == "Model loaded"
    monkeypatch.setenv("ENGINEBAY_ENGINE_ARGS", json.dumps({"chat_template": str(path)}))
    assert await load(model) == "Model loaded"


async def test_an_ordinary_model_loads(model, monkeypatch):
    monkeypatch.setenv("ENGINEBAY_ENGINE_ARGS", '{"worker_cls": "operators.Worker"}')
    args = {"max_num_seqs": 8, "kv_cache_dtype": "fp8", "mm_processor_kwargs": {"size": {"a": 1}}}
    assert await load(model, args=args, Options=["tool_parser:hermes"]) == "Model loaded"


@pytest.mark.parametrize(
    "caller",
    [
        {"peer": "ipv4:127.0.0.1:40000"},
        {"peer": "ipv6:%5B::1%5D:40000"},
        {"token": "sesame"},
        {"trusts": True},
    ],
    ids=str,
)
async def test_a_caller_that_the_operator_vouches_for_may_run_code(model, caller):
    assert await load(model, TrustRemoteCode=True, **caller) == "Model loaded"
