"""A model's configuration as SGLang's arguments and environment variables. Imports no SGLang."""

import json
import logging
from collections.abc import Mapping
from typing import Any
from urllib.parse import urlsplit

from ...common.config.schema import Checkpoint, ModelConfig, Settings
from ...common.errors import LoadError
from ...common.loopback import LOOPBACK, is_loopback, loopback_variables
from ..shared.cache_events import endpoint_for
from ..shared.imposed import impose

log = logging.getLogger(__name__)

POOLING_TASKS = ("embed", "rerank", "classify_tokens")
VIDEO_ONLY_KWARGS = ("fps", "num_frames", "nframes", "min_frames", "max_frames", "total_pixels")

# An idle scheduler otherwise spins on a whole core.
DEFAULTS = {"host": LOOPBACK, "sleep_on_idle": True, "log_level": "error"}

# The adapter depends on these, or the core does their job.
REQUIRED = {
    "incremental_streaming_output": True,
    "enable_custom_logit_processor": True,
    "skip_tokenizer_init": False,
    "tokenizer_worker_num": 1,
    "allow_auto_truncate": False,
    "preferred_sampling_params": None,
    "enable_strict_thinking": False,
    "log_requests": False,
}

# Only SGLang's HTTP server, which is not started, reads these.
HTTP_ONLY = frozenset(
    """
    api_key admin_api_key ssl_keyfile ssl_certfile ssl_ca_certs grpc_mode grpc_port warmups
    served_model_name completion_template default_chat_template_kwargs tool_server sampling_defaults
    constrained_json_whitespace_pattern constrained_json_disable_any_whitespace
    """.split()  # noqa: SIM905
)


def translate(config: ModelConfig, engine_args: Mapping[str, Any]) -> dict[str, Any]:
    """`ServerArgs` fields. `engine_args` are those that `select_engine_args` let through."""
    args = DEFAULTS | _from_settings(config.settings) | dict(engine_args)
    for key in sorted(HTTP_ONLY & args.keys()):
        log.warning("ignoring %r: only SGLang's own HTTP server reads it", key)
    if config.checkpoint.task in POOLING_TASKS:
        _check_pooling(config)
        args.setdefault("context_length", config.checkpoint.window)
    if endpoint := endpoint_for(config):
        args["kv_events_config"] = json.dumps({"publisher": "zmq", "endpoint": endpoint})
    impose(args, REQUIRED | _for_task(config))
    overrides = _read_overrides(args.get("json_model_override_args"))
    return args | {
        "json_model_override_args": json.dumps(overrides | _overrides(config.checkpoint))
    }


def environment(args: Mapping[str, Any]) -> dict[str, str]:
    """The variables that these arguments call for. One that is already set wins."""
    variables = {"SGLANG_RETURN_ORIGINAL_LOGPROB": "1"}
    encoders = [urlsplit(url) for url in args.get("encoder_urls") or ()]
    if any(url.scheme == "grpc" for url in encoders):
        variables["SGLANG_ENCODER_MM_RECEIVER_MODE"] = "grpc"
        # The check is an HTTP GET. It would evict every gRPC encoder, and SGLang would then
        # encode the images itself.
        variables["SGLANG_ENCODER_BOOTSTRAP_HEALTH_CHECK_INTERVAL"] = "0"
    if is_single_node(args):
        variables |= loopback_variables()
        hosts = [args["host"], *(url.hostname for url in encoders)]
        if all(map(is_loopback, hosts)):
            # The address on which SGLang waits for embeddings and for the other ranks.
            variables["SGLANG_HOST_IP"] = LOOPBACK
    return variables


def is_single_node(args: Mapping[str, Any]) -> bool:
    return args.get("nnodes", 1) == 1 and not args.get("dist_init_addr")


def _from_settings(settings: Settings) -> dict[str, Any]:
    args = {
        "context_length": settings.max_model_len,
        "dtype": settings.dtype,
        "mem_fraction_static": settings.gpu_memory_utilization,
        "max_running_requests": settings.max_num_seqs,
        "disable_decode_cuda_graph": settings.enforce_eager,
        "disable_prefill_cuda_graph": settings.enforce_eager,
        "disable_radix_cache": True if settings.enable_prefix_caching is False else None,
        "chunked_prefill_size": -1 if settings.enable_chunked_prefill is False else None,
        "tp_size": settings.tensor_parallel_size,
        "pp_size": settings.pipeline_parallel_size,
        "dp_size": settings.data_parallel_size,
        "quantization": settings.quantization,
        "load_format": settings.load_format,
        "kv_cache_dtype": settings.cache_type_k,
        "speculative_draft_model_path": settings.draft_model,
        # A whole small model. An EAGLE head needs `speculative_algorithm` in engine_args.
        "speculative_algorithm": "STANDALONE" if settings.draft_model else None,
        "trust_remote_code": settings.trust_remote_code,
        "log_level": "info" if settings.disable_log_stats is False else None,
    }
    if limits := settings.media_limits:
        args["limit_mm_data_per_request"] = limits
    if kwargs := settings.mm_processor_kwargs:
        image = {key: value for key, value in kwargs.items() if key not in VIDEO_ONLY_KWARGS}
        args["mm_process_config"] = {"image": image, "video": kwargs}
    return {key: value for key, value in args.items() if value is not None}


def _for_task(config: ModelConfig) -> dict[str, Any]:
    pools = config.checkpoint.task in POOLING_TASKS
    args = {
        "model_path": config.checkpoint.path,
        "tokenizer_path": config.tokenizer_path,
        "is_embedding": pools,
        # llguidance refuses a tokenizer with no end token, such as BERT's.
        "grammar_backend": "none" if pools else "llguidance",
    }
    if pools:
        # Pooling needs every token's state from one pass.
        args |= {"disable_radix_cache": True, "chunked_prefill_size": -1}
    return args


def _overrides(checkpoint: Checkpoint) -> dict[str, Any]:
    """Changes to the checkpoint's config.json."""
    overrides: dict[str, Any] = {}
    if checkpoint.task in POOLING_TASKS and "position_embedding_type" not in checkpoint.hf_config:
        # SGLang's BERT still reads this, and transformers no longer gives it a default.
        overrides["position_embedding_type"] = "absolute"
    if checkpoint.task == "rerank":
        # The core expects logits, and SGLang would apply the checkpoint's sigmoid.
        overrides["sbert_ce_default_activation_function"] = None
    if checkpoint.task == "classify_tokens":
        # It has the same weights; `patches/pooling.py` applies its classifier to every token.
        overrides["architectures"] = ["BertForSequenceClassification"]
    return overrides


def _check_pooling(config: ModelConfig) -> None:
    checkpoint = config.checkpoint
    pooling = checkpoint.pooling
    if checkpoint.task in POOLING_TASKS and not pooling.is_plain:
        names = " and ".join(pooling.other_modules) or "Pooling"
        problem = f"this checkpoint's sentence-transformers modules ({names})"
    elif pooling.answers:
        problem = "a reranker that scores by the logits of its next token"
    elif checkpoint.task == "classify_tokens" and checkpoint.hf_config.get("model_type") != "bert":
        problem = "token classification on any architecture but BERT"
    else:
        return
    raise LoadError(f"SGLang cannot run {problem}; serve the model on the transformers engine")


def _read_overrides(value: Any) -> dict[str, Any]:
    try:
        return dict(json.loads(value) if isinstance(value, str) else value or {})
    except (TypeError, ValueError) as error:
        raise LoadError(f"json_model_override_args must be a JSON object: {error}") from None
