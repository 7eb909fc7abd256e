import json

import pytest

from enginebay.common.config.engine_args import select_engine_args
from enginebay.common.config.options import split_option
from enginebay.common.config.resolve import resolve
from enginebay.common.errors import LoadError
from enginebay.services.localai import backend_pb2 as pb
from enginebay.services.localai.config.model_options import read_model_options


@pytest.fixture
def configure(tmp_path):
    (tmp_path / "tiny").mkdir()
    config = {"architectures": ["LlamaForCausalLM"], "max_position_embeddings": 8192}
    (tmp_path / "tiny/config.json").write_text(json.dumps(config))

    def configure(engine="vllm", args=None, **fields):
        options = pb.ModelOptions(
            Model="tiny", ModelPath=str(tmp_path), EngineArgs=json.dumps(args or {}), **fields
        )
        return resolve(read_model_options(options), engine)

    return configure


@pytest.mark.parametrize(
    ("option", "expected"),
    [
        ("tool_parser:hermes", ("tool_parser", "hermes", False)),
        ("tool_parser: none ", ("tool_parser", "none", False)),
        ("revision:1234", ("revision", "1234", False)),
        ("url:http://a/b=c", ("url", "http://a/b=c", False)),
        ("--enable-prefix-caching", ("enable_prefix_caching", True, True)),
        ("--max-num-seqs:8", ("max_num_seqs", 8, True)),
        ("--enforce-eager=False", ("enforce_eager", False, True)),
        (
            '--speculative-config={"method": "ngram"}',
            ("speculative_config", {"method": "ngram"}, True),
        ),
    ],
)
def test_an_option_in_each_spelling(option, expected):
    assert split_option(option) == expected


def test_each_layer_overrules_the_one_before_in_any_spelling(configure, monkeypatch):
    monkeypatch.setenv("ENGINEBAY_ENGINE_ARGS", '{"max_model_len": 100}')
    options = ["--max-model-len=250", "context_length:300"]
    assert configure().settings.max_model_len == 100
    assert configure(MaxModelLen=200).settings.max_model_len == 200
    assert configure(MaxModelLen=200, Options=options).settings.max_model_len == 300
    assert configure(Options=options, args={"max_seq_len": "400"}).settings.max_model_len == 400


def test_sglang_spellings_are_translated(configure):
    args = {"mem_fraction_static": 0.5, "tp_size": 2, "disable_radix_cache": True, "dtype": "half"}
    config = configure(args=args, GPUMemoryUtilization=0.8)
    settings = config.settings
    assert (settings.gpu_memory_utilization, settings.tensor_parallel_size) == (0.5, 2)
    assert (settings.enable_prefix_caching, settings.dtype) == (False, "float16")
    assert config.engine_args == {}
    assert configure(GPUMemoryUtilization=0.8).settings.gpu_memory_utilization == 0.8


@pytest.mark.parametrize(("given", "used"), [(0, None), (4096, None), (1024, 1024), (10**6, 8192)])
def test_context_size_counts_unless_it_is_localais_default(configure, given, used):
    assert configure(ContextSize=given).settings.max_model_len == used


def test_what_becomes_of_other_arguments(configure, caplog):
    config = configure(
        args={"block_size": 32, "schedule_policy": "fcfs"},
        Options=["kv_cache_dtype:fp8", "voice:models/voice", "--no-async-scheduling"],
        SwapSpace=4,
    )
    accepted = {"block_size", "kv_cache_dtype", "async_scheduling"}
    selected = select_engine_args(config, accepted)
    assert selected == {"block_size": 32, "kv_cache_dtype": "fp8", "async_scheduling": False}
    assert all(key in caplog.text for key in ("schedule_policy", "voice", "swap_space"))


@pytest.mark.parametrize("fields", [{"args": {"max_num_seq": 1}}, {"Options": ["--max-num-seq=1"]}])
def test_an_unknown_engine_argument_fails_with_a_hint(configure, fields):
    with pytest.raises(LoadError, match=r"'max_num_seq' .* did you mean 'max_num_seqs'"):
        select_engine_args(configure(**fields), {"block_size"})


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"DType": "float7"}, "dtype"),
        ({"MaxModelLen": -5}, "max_model_len"),
        ({"Options": ["max_tools:many"]}, "max_tools"),
        ({"args": [1]}, "EngineArgs must be a JSON object"),
        ({"Options": ["chat_template:missing.jinja"]}, "chat_template"),
        ({"Type": "OVModelForCausalLM"}, "OpenVINO"),
        ({"LoraAdapters": ["a", "b"], "LoraScales": [1]}, "LoraScales"),
    ],
)
def test_a_bad_setting_is_named(configure, fields, words):
    with pytest.raises(LoadError, match=words):
        configure(**fields)


def test_a_limit_comes_from_the_model_or_else_the_environment(configure, monkeypatch):
    monkeypatch.setenv("ENGINEBAY_MAX_TOOLS", "7")
    assert configure().limits.max_tools == 7
    assert configure(Options=["max_tools:9"]).limits.max_tools == 9


@pytest.mark.parametrize(
    ("fields", "warning"),
    [
        ({"Type": "Nonsense"}, "ignoring type 'Nonsense'"),
        ({"ContextSize": 9000}, "context_size is cut from 9000"),
        ({"RopeFreqBase": 5e5}, "ignoring rope_freq_base"),
        ({"MainGPU": "1"}, "ignoring main_gpu"),
    ],
)
def test_a_field_that_does_not_fit_the_model_or_engine_warns(configure, caplog, fields, warning):
    configure(**fields)
    assert warning in caplog.text


def test_each_of_the_embedded_engines_tuning_keys_only_warns_on_another():
    from enginebay.backends.transformers.loop.arguments import Arguments
    from enginebay.common.config.engine_args import select_engine_args
    from enginebay.common.config.resolve import resolve_settings
    from enginebay.common.config.schema import ModelSpec

    tuning = dict.fromkeys({*Arguments.__struct_fields__} - {"forced_bos_token"}, "off")
    config = resolve_settings(ModelSpec(model="m", engine_args=tuning), "vllm")
    assert "cpu_kernels" in tuning
    assert select_engine_args(config, accepted=()) == {}
