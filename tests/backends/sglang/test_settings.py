import json

import pytest

from enginebay.backends.sglang.settings import environment, translate
from enginebay.common.config.schema import Checkpoint, ModelConfig, Pooling, Settings
from enginebay.common.errors import LoadError

MEAN = Pooling()


def config(task="generate", *, model_type="bert", pooling=MEAN, **settings):
    checkpoint = Checkpoint(
        path="/model",
        hf_config={"model_type": model_type},
        task=task,
        window=512,
        eos_token_ids=(),
        pooling=pooling,
    )
    return ModelConfig(
        engine="sglang",
        identity="model",
        name="model",
        checkpoint=checkpoint,
        tokenizer_path="/tokenizer",
        settings=Settings(**settings),
    )


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"max_model_len": 100}, {"context_length": 100}),
        ({"dtype": "bfloat16"}, {"dtype": "bfloat16"}),
        ({"gpu_memory_utilization": 0.5}, {"mem_fraction_static": 0.5}),
        ({"max_num_seqs": 3}, {"max_running_requests": 3}),
        (
            {"enforce_eager": True},
            {"disable_decode_cuda_graph": True, "disable_prefill_cuda_graph": True},
        ),
        ({"enable_prefix_caching": False}, {"disable_radix_cache": True}),
        ({"enable_chunked_prefill": False}, {"chunked_prefill_size": -1}),
        ({"enable_prefix_caching": True, "enable_chunked_prefill": True}, {}),
        ({"tensor_parallel_size": 2}, {"tp_size": 2}),
        ({"pipeline_parallel_size": 2}, {"pp_size": 2}),
        ({"data_parallel_size": 2}, {"dp_size": 2}),
        ({"quantization": "fp8"}, {"quantization": "fp8"}),
        ({"load_format": "dummy"}, {"load_format": "dummy"}),
        ({"cache_type_k": "fp8_e4m3"}, {"kv_cache_dtype": "fp8_e4m3"}),
        (
            {"draft_model": "/small"},
            {"speculative_draft_model_path": "/small", "speculative_algorithm": "STANDALONE"},
        ),
        ({"trust_remote_code": True}, {"trust_remote_code": True}),
        ({"disable_log_stats": False}, {"log_level": "info"}),
        (
            {"limit_mm_per_prompt": {"image": 0, "video": {"count": 2, "width": 8}}},
            {"limit_mm_data_per_request": {"image": 0, "video": 2}},
        ),
        (
            {"mm_processor_kwargs": {"max_pixels": 9, "fps": 1}},
            {
                "mm_process_config": {
                    "image": {"max_pixels": 9},
                    "video": {"max_pixels": 9, "fps": 1},
                }
            },
        ),
    ],
)
def test_a_setting_changes_exactly_its_arguments(settings, expected):
    assert translate(config(**settings), {}) == translate(config(), {}) | expected


def test_engine_arguments_beat_defaults_but_not_what_the_adapter_needs(caplog):
    given = {"sleep_on_idle": False, "grammar_backend": "xgrammar", "api_key": "secret"}
    args = translate(config(), given)
    assert (args["sleep_on_idle"], args["grammar_backend"]) == (False, "llguidance")
    assert len(caplog.records) == 2
    assert "grammar_backend" in caplog.text
    assert "api_key" in caplog.text
    assert "secret" not in caplog.text


def test_pooling_sees_whole_inputs_whatever_localai_injects():
    args = translate(config("embed", enable_prefix_caching=True, enable_chunked_prefill=True), {})
    assert args["is_embedding"]
    assert args["disable_radix_cache"]
    assert (args["chunked_prefill_size"], args["context_length"]) == (-1, 512)


@pytest.mark.parametrize("given", ['{"num_labels": 3}', {"num_labels": 3}])
def test_a_users_model_overrides_are_kept_beside_ours(given):
    args = translate(config("rerank"), {"json_model_override_args": given})
    assert json.loads(args["json_model_override_args"]) == {
        "num_labels": 3,
        "position_embedding_type": "absolute",
        "sbert_ce_default_activation_function": None,
    }


@pytest.mark.parametrize(
    "refused",
    [
        config("embed", pooling=Pooling(other_modules=("Dense",))),
        config("rerank", pooling=Pooling(other_modules=("Dense",))),
        config("rerank", pooling=Pooling(answers=("yes", "no"))),
        config("embed", pooling=Pooling(mode="other")),
        config("classify_tokens", model_type="deberta-v2"),
    ],
)
def test_pooling_that_would_be_wrong_is_refused(refused):
    with pytest.raises(LoadError, match="transformers engine"):
        translate(refused, {})


def test_one_node_stays_on_loopback_and_several_do_not():
    alone = environment(translate(config(), {}))
    assert (alone["GLOO_SOCKET_IFNAME"], alone["SGLANG_HOST_IP"]) == ("lo", "127.0.0.1")
    several = environment(translate(config(), {"nnodes": 2}))
    assert not several.keys() & {"GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME", "SGLANG_HOST_IP"}


@pytest.mark.parametrize(("host", "is_local"), [("127.0.0.1", True), ("encoder.invalid", False)])
def test_grpc_encoders_are_never_evicted_and_can_answer(host, is_local):
    variables = environment(translate(config(), {"encoder_urls": [f"grpc://{host}:1"]}))
    assert variables["SGLANG_ENCODER_MM_RECEIVER_MODE"] == "grpc"
    assert variables["SGLANG_ENCODER_BOOTSTRAP_HEALTH_CHECK_INTERVAL"] == "0"
    assert ("SGLANG_HOST_IP" in variables) == is_local
