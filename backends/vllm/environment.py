"""The variables that vLLM's processes inherit. One that the user has set is left alone."""

import os
from importlib.util import find_spec

from ...common.config.schema import ModelConfig
from ...common.loopback import LOOPBACK, loopback_variables

# A socket's path holds about 104 bytes, and vLLM names each with a UUID.
MAX_SOCKET_FOLDER_LENGTH = 60
MAX_SUPPRESSED = 256


def prepare_environment(config: ModelConfig) -> None:
    # llguidance's own messages quote the output.
    variables = {"VLLM_NO_USAGE_STATS": "1", "LLGUIDANCE_LOG_LEVEL": "0"}
    if 0 < len(config.scratch_dir) <= MAX_SOCKET_FOLDER_LENGTH:
        variables["VLLM_RPC_BASE_PATH"] = config.scratch_dir
    if config.checkpoint.task != "generate" and config.checkpoint.window:
        # vLLM would stop at the tokenizer's length. `arguments.py` keeps within the window.
        variables["VLLM_ALLOW_LONG_MAX_MODEL_LEN"] = "1"
    if not spans_nodes(config):
        variables |= {"VLLM_HOST_IP": LOOPBACK, **loopback_variables()}
    if needs_rules_processor(config) and has_older_runner():
        variables["VLLM_USE_V2_MODEL_RUNNER"] = "0"
    for name, value in variables.items():
        os.environ.setdefault(name, value)


def needs_rules_processor(config: ModelConfig) -> bool:
    """A few suppressed tokens go as a bias, which keeps speculation."""
    rules = config.generation_rules
    is_bias = rules.in_force == ["suppress_tokens"] and len(rules.suppress_tokens) <= MAX_SUPPRESSED
    return bool(rules.in_force) and not is_bias


def has_older_runner() -> bool:
    """Its logits processors have the tokens at hand. The newer one's must wait for the GPU."""
    return find_spec("vllm.v1.worker.gpu_model_runner") is not None


def spans_nodes(config: ModelConfig) -> bool:
    """Whether the arguments ask for peers on other machines, which must be able to connect."""
    args = config.engine_args
    num_ranks = config.settings.data_parallel_size or 1
    return (
        int(args.get("nnodes") or 1) > 1
        or args.get("data_parallel_size_local") not in (None, num_ranks, str(num_ranks))
        or "ray" in (args.get("distributed_executor_backend"), args.get("data_parallel_backend"))
        or any(map(args.get, ("data_parallel_address", "kv_transfer_config", "ec_transfer_config")))
    )
