"""The adapter against the installed vLLM's real classes, with no model running.

It needs no accelerator, so it runs on the official package too: see check-official.sh.
"""

import dataclasses
import importlib.util
import inspect
import logging
import os
import pkgutil
import shutil
import subprocess
import sys
from types import SimpleNamespace

import msgspec
import numpy as np
import pytest
import torch
from msgspec.structs import replace
from transformers import AutoTokenizer
from vllm.config import CacheConfig, DeviceConfig, KVTransferConfig, VllmConfig
from vllm.distributed import kv_events
from vllm.logprobs import Logprob
from vllm.outputs import CompletionOutput, PoolingRequestOutput, RequestOutput
from vllm.renderers import renderer_from_config
from vllm.sampling_params import SamplingParams
from vllm.tokenizers import get_tokenizer
from vllm.v1.engine.async_llm import AsyncLLM
from vllm.v1.engine.input_processor import InputProcessor
from vllm.v1.metrics.loggers import PerEngineStatLoggerAdapter
from vllm.v1.metrics.stats import SchedulerStats
from vllm.v1.structured_output.backend_guidance import GuidanceBackend
from vllm.v1.worker.gpu.sample.logits_processor import interface, loader

from enginebay.backends.shared.cache_events import CacheEventReader
from enginebay.backends.shared.generation_rules import RULES_KEY, encode_rules
from enginebay.backends.shared.nodes import VLLM_MASTER, VLLM_OWN_FRONTS
from enginebay.backends.shared.staged_lora import StagedLora
from enginebay.backends.vllm import (
    cpu_worker,
    engine,
    follower,
    pooling,
    prompts,
    sampling,
    scoring,
)
from enginebay.backends.vllm.arguments import build_args, read_user_args
from enginebay.backends.vllm.environment import spans_nodes
from enginebay.backends.vllm.usage import UsageMeter
from enginebay.common.config.resolve import DEFAULTS_VARIABLE, resolve
from enginebay.common.config.schema import GenerationRules, ModelSpec, Pooling
from enginebay.common.engine import Feature, GenerateRequest, Media, PoolRequest, Sampling
from enginebay.common.engine.reports import BlocksRemoved, BlocksStored, CacheCleared, Usage
from enginebay.common.engine.tensor import Tensor
from enginebay.common.errors import InvalidRequest, LoadError, Unsupported
from tests.checkpoints import MINILM, SMOLLM, SMOLVLM, fetch

NEWER_RULES = "generation_rules:RulesProcessor"
WEIGHTS = shutil.ignore_patterns("*.safetensors")


@pytest.fixture(autouse=True)
def no_default_arguments(monkeypatch):
    monkeypatch.delenv(DEFAULTS_VARIABLE, raising=False)


def configure(model=SMOLLM, **engine_args):
    spec = ModelSpec(model=fetch(model, weights=False), engine_args=engine_args)
    return resolve(spec, "vllm", weights=False)


def arguments(model=SMOLLM, adapters=None, **engine_args):
    config = configure(model, **engine_args)
    return build_args(config, read_user_args(config), adapters or {})


@pytest.fixture(scope="module")
def front():
    """The half of `AsyncLLM` that checks and prepares requests."""
    args = arguments(
        SMOLVLM, max_model_len=512, mm_processor_kwargs={"size": {"longest_edge": 512}}
    )
    config = VllmConfig(
        model_config=args.create_model_config(),
        device_config=DeviceConfig("cpu"),
        structured_outputs_config=args.structured_outputs_config,
    )
    renderer = renderer_from_config(config)
    yield SimpleNamespace(
        model_config=config.model_config,
        renderer=renderer,
        processor=InputProcessor(config, renderer),
    )
    renderer.shutdown()


def test_settings_in_any_spelling_reach_vllm():
    args = arguments(
        context_length=1024,
        torch_dtype="half",
        mem_fraction_static=0.5,
        max_running_requests=7,
        disable_cuda_graph=True,
        disable_radix_cache=True,
        tp_size=2,
        max_num_batched_tokens="256",
        log_level="error",
    )
    assert (args.max_model_len, args.dtype, args.gpu_memory_utilization) == (1024, "float16", 0.5)
    assert (args.max_num_seqs, args.enforce_eager, args.enable_prefix_caching) == (7, True, False)
    assert (args.tensor_parallel_size, args.max_num_batched_tokens) == (2, 256)
    assert args.log_level == "ERROR"


def test_nested_configs_become_vllms_classes():
    transfer = {"kv_connector": "NixlConnector", "kv_role": "kv_both"}
    speculation = {"method": "ngram", "num_speculative_tokens": 2}
    args = arguments(kv_transfer_config=transfer, speculative_config=speculation)
    assert isinstance(args.kv_transfer_config, KVTransferConfig)
    assert args.kv_transfer_config.kv_role == "kv_both"
    assert args.speculative_config == speculation


@pytest.mark.parametrize(
    ("engine_args", "words"),
    [
        ({"max_num_batched_token": 8}, "did you mean 'max_num_batched_tokens'"),
        ({"compilation_config": {"cudagraph_mod": 0}}, "did you mean 'cudagraph_mode'"),
        ({"compilation_config": {"pass_config": {"nonsense": 1}}}, "config.pass_config; remove"),
        ({"speculative_config": {"methd": "ngram"}}, "did you mean 'method'"),
        ({"kv_transfer_config": 3}, "must be a mapping"),
        ({"block_size": "large"}, "block_size cannot be 'large'"),
        ({"scheduling_policy": "random"}, "scheduling_policy cannot be 'random'"),
    ],
)
def test_a_bad_argument_is_named(engine_args, words):
    with pytest.raises(LoadError, match=words):
        arguments(**engine_args)


def test_localais_draft_model_and_cache_type_are_translated():
    draft = fetch(SMOLLM)
    args = arguments(draft_model=draft, cache_type_k="fp8", cache_type_v="fp8")
    assert args.speculative_config == {"model": draft, "num_speculative_tokens": 3}
    assert args.kv_cache_dtype == "fp8"
    own = {"num_speculative_tokens": 5}
    args = arguments(draft_model=draft, speculative_config=own)
    assert args.speculative_config == own | {"model": draft}
    own["method"] = "ngram"
    assert arguments(draft_model=draft, speculative_config=own).speculative_config == own


@pytest.mark.parametrize("key", ["quantization", "load_format"])
def test_bitsandbytes_names_its_plugin(key):
    if importlib.util.find_spec("vllm_bnb_plugin"):
        assert getattr(arguments(**{key: "bitsandbytes"}), key) == "bitsandbytes"
    else:
        with pytest.raises(LoadError, match=r"install .* vllm-bnb-plugin"):
            arguments(**{key: "bitsandbytes"})


def test_grammars_work_with_a_token_that_has_no_logit(tmp_path):
    """Gemma 3 1B's tokenizer has its image token one past the end of the vocabulary."""
    folder = shutil.copytree(fetch(SMOLLM, weights=False), tmp_path / "model", ignore=WEIGHTS)
    original = AutoTokenizer.from_pretrained(folder, extra_special_tokens={"image_token": "<img>"})
    original.save_pretrained(folder)
    config = resolve(ModelSpec(model=str(folder)), "vllm", weights=False)
    num_logits = config.checkpoint.text_config["vocab_size"]
    assert len(original) == num_logits + 1

    given = build_args(replace(config, scratch_dir=str(tmp_path)), {}, {}).tokenizer
    tokenizer = get_tokenizer(given)
    assert GuidanceBackend._build_ll_tokenizer(tokenizer, num_logits).vocab_size == num_logits
    assert tokenizer.encode("<|im_start|>Hé 12") == original.encode("<|im_start|>Hé 12")
    assert arguments().tokenizer == configure().tokenizer_path


def test_dropped_and_overruled_arguments_warn(caplog):
    constraint = {"backend": "xgrammar", "disable_any_whitespace": True}
    with caplog.at_level(logging.WARNING):
        args = arguments(swap_space=4, structured_outputs_config=constraint)
    assert args.structured_outputs_config.backend == "guidance"
    assert args.structured_outputs_config.disable_any_whitespace
    assert "swap_space" in caplog.text and "xgrammar" in caplog.text


def test_an_argument_that_has_moved_names_the_version(monkeypatch):
    monkeypatch.setattr("enginebay.backends.vllm.arguments._defaults", lambda *_: {"gone": 1})
    with pytest.raises(LoadError, match=r"vllm \d+\.\d+.* no argument 'gone'"):
        arguments()


def test_what_localai_sets_for_every_model_does_not_break_an_encoder():
    args = arguments(
        MINILM, enable_prefix_caching=True, enable_chunked_prefill=True, max_model_len=2048
    )
    assert (args.enable_prefix_caching, args.enable_chunked_prefill) == (None, None)
    model = args.create_model_config()
    assert (model.max_model_len, model.pooler_config.seq_pooling_type) == (512, "MEAN")


def test_a_module_that_vllm_would_skip_is_refused():
    config = configure(MINILM)
    checkpoint = replace(config.checkpoint, pooling=Pooling(other_modules=("Dense", "LayerNorm")))
    with pytest.raises(LoadError, match="LayerNorm"):
        build_args(replace(config, checkpoint=checkpoint), {}, {})


def test_a_lora_rank_is_rounded_up_to_one_that_vllm_takes():
    args = arguments(adapters={"a": StagedLora("a", 4, ()), "b": StagedLora("b", 12, ())})
    assert (args.enable_lora, args.max_lora_rank, args.max_loras) == (True, 16, 2)
    with pytest.raises(LoadError, match="rank"):
        arguments(adapters={"a": StagedLora("a", 9999, ())})


def test_only_peers_elsewhere_lift_the_loopback_rule():
    assert not spans_nodes(configure(tp_size=2, dp_size=2, data_parallel_size_local=2))
    assert spans_nodes(configure(dp_size=2, data_parallel_size_local=1))
    assert spans_nodes(configure(distributed_executor_backend="ray"))


async def test_vllm_accepts_a_request_with_every_field(front):
    fields = Sampling(
        **{"min_tokens": 9, "temperature": 0.5, "top_k": 3, "top_p": 0.9, "min_p": 0.1},
        **{"repetition_penalty": 1.1, "frequency_penalty": 0.2, "presence_penalty": 0.3},
        **{"logit_bias": {5: -1.0}, "banned_sequences": ((6, 7),), "seed": -1, "logprobs": 2},
        **{"prompt_logprobs": 0, "prompt_logprobs_start": 2},
    )
    request = GenerateRequest(token_ids=[9, 8, 7], sampling=fields, grammar='start: <[1]> "a"')
    sampling.check_limits(request, front.model_config.max_logprobs)
    prompt, _ = await prompts.render(front, request, resend=False)
    params = sampling.sampling_params(request, 4, [3])
    sent = front.processor.process_inputs("0", prompt, params, ("generate",)).sampling_params
    received = msgspec.msgpack.decode(msgspec.msgpack.encode(sent), type=dict)
    assert received["_bad_words_token_ids"] == [[6, 7]]
    assert (sent.min_tokens, sent.seed, sent.skip_reading_prefix_cache) == (4, 2**63 - 1, False)
    assert (sent.stop_token_ids, sent.eos_token_id) == ([3], None)
    assert sent.structured_outputs._backend == "guidance"


async def test_an_image_is_expanded_and_one_without_a_placeholder_refused(front):
    image = Media("image", Tensor.from_numpy(np.zeros((32, 32, 3), np.uint8)), "black")
    token_ids = front.renderer.tokenizer.encode("<image>What is it?")
    request = GenerateRequest(token_ids=token_ids, sampling=Sampling(), media=(image,))
    assert prompts.input_features(front) == {Feature.IMAGE}
    _, length = await prompts.render(front, request, resend=True)
    assert length == len(token_ids) + 66  # 64 image tokens and three markers, for one placeholder.
    with pytest.raises(InvalidRequest, match="media"):
        await prompts.render(front, replace(request, token_ids=token_ids[1:]), resend=False)


def test_audio_and_video_are_in_the_form_that_vllm_parses():
    from vllm.multimodal.parse import MultiModalDataParser

    audio = Media("audio", Tensor.from_numpy(np.zeros(8000, np.float32)), "a", 8000.0)
    video = Media("video", Tensor.from_numpy(np.zeros((4, 8, 8, 3), np.uint8)), "v", 2.0)
    parser = MultiModalDataParser(target_sr=16000, video_needs_metadata=True)
    items = parser.parse_mm_data({"audio": [prompts._item(audio)], "video": [prompts._item(video)]})
    assert len(items["audio"].get(0)) == 16000
    frames, metadata = items["video"].get(0)
    assert (frames.shape, metadata["duration"]) == ((4, 8, 8, 3), 2.0)


@pytest.mark.parametrize(
    ("fields", "name"),
    [
        ({"temperature": 2.5}, "temperature"),
        ({"presence_penalty": -3.0}, "presence_penalty"),
        ({"logit_bias": dict.fromkeys(range(1025), 1.0)}, "logit_bias"),
        ({"banned_sequences": ((1, 2),) * 200}, "bad words"),
    ],
)
def test_vllms_own_limits_are_refused_by_name(fields, name):
    with pytest.raises(Unsupported, match=name):
        sampling.check_limits(GenerateRequest(token_ids=[1], sampling=Sampling(**fields)), 20)


def test_the_limits_that_kill_a_gpu_worker_are_still_the_same():
    from vllm.v1.worker.gpu.sample import logit_bias

    assert logit_bias.MAX_NUM_LOGIT_BIAS_TOKENS >= sampling.MAX_LOGIT_BIAS_TOKENS
    assert logit_bias.MAX_NUM_STOP_TOKEN_IDS > sampling.MAX_STOP_TOKENS


def test_segment_ids_are_passed_on():
    request = PoolRequest(output=Feature.RERANK, token_ids=[1, 2, 3], segment_ids=[0, 1, 1])
    params = pooling.pooling_params(request, "classify")
    assert params.use_activation is False
    assert params.extra_kwargs["compressed_token_type_ids"] in (1, (1, 3))


@pytest.mark.parametrize("start", [1, 30, 32, 33, 39])
@pytest.mark.parametrize("pads_cached_rows", [True, False])
async def test_scoring_is_whole_on_both_model_runners(start, pads_cached_rows):
    """Everything is cached, in blocks of 8, and the token at each position scores -position."""

    async def run_once(token_ids, params):
        cached = 0 if params.skip_reading_prefix_cache else (len(token_ids) - 1) // 8 * 8
        junk = [{-1: Logprob(0.0)}] * cached if pads_cached_rows else []
        rows = [None, *junk, *({id: Logprob(-float(id))} for id in token_ids[cached + 1 :])]
        id = len(token_ids)
        made = CompletionOutput(0, "", [id], None, [{id: Logprob(-float(id))}], None, "length")
        return RequestOutput("0", None, token_ids, rows, [made], True, num_cached_tokens=cached)

    first = await run_once(list(range(40)), SamplingParams())
    scored = await scoring.read_prompt_logprobs(first, start, 0, run_once)
    assert [(one.token_id, one.logprob) for one in scored] == [(i, -i) for i in range(start, 40)]


def test_generation_rules_need_every_replica_to_be_ours():
    def build(**args):
        config = configure(data_parallel_size=2, data_parallel_size_local=1, **args)
        config = replace(config, generation_rules=GenerationRules(no_repeat_ngram_size=2))
        return build_args(config, read_user_args(config), {})

    (path,) = build(nnodes=2).logits_processors
    assert inspect.isclass(pkgutil.resolve_name(path))
    with pytest.raises(LoadError, match="no_repeat_ngram_size on replicas that `vllm serve`"):
        build()


def test_an_adapter_is_refused_on_several_nodes():
    config = replace(configure(nnodes=2), adapters=("any",))
    with pytest.raises(LoadError, match="no LoRA adapter with nnodes"):
        build_args(config, read_user_args(config), {})


def test_the_newer_runner_applies_generation_rules():
    """A slot keeps nothing of its last request, and a row reads only up to its own position."""
    (processor_class,) = loader._load_v2_logitsprocs([f"{engine.__package__}.{NEWER_RULES}"])
    tokens = torch.tensor([[1, 2, 1, 3], [4, 5, 4, 4], [1, 2, 1, 3]])
    state = {field.name: None for field in dataclasses.fields(interface.LogitsProcRequestState)}
    state["all_token_ids"] = SimpleNamespace(gpu=tokens)
    state["prompt_len"] = SimpleNamespace(np=np.array([2, 3, 2]))
    processor = processor_class(None, interface.LogitsProcRequestState(**state))
    rules = GenerationRules(no_repeat_ngram_size=2, begin_suppress_tokens=(0,))
    encoded = encode_rules(rules, GenerateRequest(token_ids=[1], sampling=Sampling()))
    for slot in range(3):
        assert processor.add_request(slot, SamplingParams(extra_args={RULES_KEY: encoded}))
    assert not processor.add_request(2, SamplingParams())
    step = {field.name: None for field in dataclasses.fields(interface.LogitsContext)}
    step |= {"expanded_idx_mapping": torch.tensor([1, 2, 0]), "pos": torch.tensor([2, 2, 2])}
    logits = processor.apply(torch.zeros(3, 6), interface.LogitsContext(**step))
    assert [row.nonzero().flatten().tolist() for row in logits] == [[0, 5], [], [2]]


def test_the_calls_of_several_ranks_fit_their_signatures():
    *names, stats = list(inspect.signature(follower.CoreEngineProcManager).parameters)[:8]
    assert names == [
        *("local_engine_count", "start_index", "local_start_index", "vllm_config"),
        *("local_client", "handshake_address", "executor_class"),
    ]
    assert stats in ("log_stats", "collect_stats")
    inspect.signature(follower.MultiprocExecutor).bind("config", monitor_workers=False)
    args = arguments()
    inspect.signature(args.create_engine_config).bind("context", headless=True)
    assert {name: getattr(args, name) for name in VLLM_MASTER} == VLLM_MASTER
    assert all(hasattr(args, name) for name in VLLM_OWN_FRONTS)
    assert "determine_available_memory" in vars(cpu_worker.CPUWorker)


def test_usage_is_read_from_each_ranks_statistics():
    meter = UsageMeter()
    loggers = PerEngineStatLoggerAdapter(None, [0, 1], meter.add_rank)
    for rank, (running, used) in enumerate([(1, 0.25), (2, 0.75)]):
        stats = SchedulerStats(num_running_reqs=running, kv_cache_usage=used)
        loggers.record(stats, None, engine_idx=rank)
    assert meter.read(SimpleNamespace(num_gpu_blocks=8, block_size=16)) == Usage(3, 8, 16, 0.5)


def test_the_cache_events_of_a_second_rank_are_read(tmp_path):
    endpoint = f"ipc://{tmp_path}/inproc-kv"
    settings = {"enable_kv_cache_events": True, "publisher": "zmq", "endpoint": endpoint}
    config = arguments(kv_events_config=settings).kv_events_config
    events = [
        kv_events.BlockStored([b"a", b"b"], None, [1, 2, 3, 4], 2, None, "GPU", None),
        kv_events.BlockRemoved([b"b"], "GPU"),
        kv_events.AllBlocksCleared(),
    ]
    publisher = kv_events.EventPublisherFactory.create(config, 1)
    reader = CacheEventReader(endpoint, 2, None)
    while not (read := reader.take()):  # What is sent before the reader has joined is lost.
        publisher.publish(kv_events.KVEventBatch(0.0, events))
        os.sched_yield()
    publisher.shutdown()
    first, second = read[0].hashes
    stored = BlocksStored(None, [first, second], [1, 2, 3, 4])
    assert read[:3] == [stored, BlocksRemoved([second]), CacheCleared()]


def test_the_calls_on_a_running_engine_fit_their_signatures():
    calls = {
        AsyncLLM.from_engine_args: (["args"], {"usage_context": None, "stat_loggers": None}),
        AsyncLLM.generate: (["self", "prompt", "params", "id"], {"lora_request": None}),
        AsyncLLM.encode: (["self", "prompt", "params", "id"], {"lora_request": None}),
        AsyncLLM.add_lora: (["self", "lora"], {}),
        AsyncLLM.get_supported_tasks: (["self"], {}),
        AsyncLLM.get_tokenizer: (["self"], {}),
        AsyncLLM.do_log_stats: (["self"], {}),
        AsyncLLM.shutdown: (["self"], {}),
    }
    for function, (args, kwargs) in calls.items():
        inspect.signature(function).bind(*args, **kwargs)
    assert not inspect.iscoroutinefunction(AsyncLLM.get_tokenizer)
    assert isinstance(AsyncLLM.errored, property)
    assert {"output_handler", "log_stats", "renderer"} <= set(AsyncLLM.__init__.__code__.co_names)
    assert "kv_transfer_params" in inspect.signature(RequestOutput).parameters
    assert "error" in inspect.signature(PoolingRequestOutput).parameters
    assert "kv_cache_memory_bytes" in {field.name for field in dataclasses.fields(CacheConfig)}


@pytest.mark.slow
def test_vllms_own_command_line_is_reached():
    code = "from enginebay.backends.vllm.cli import exec_vllm; exec_vllm(['serve', '--help=all'])"
    env = os.environ | {"VLLM_TARGET_DEVICE": "cpu"}  # Even its help needs a device.
    result = subprocess.run([sys.executable, "-c", code], env=env, capture_output=True, text=True)
    assert "--data-parallel-start-rank" in result.stdout, result.stderr[-2000:]
