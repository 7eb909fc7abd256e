"""The variables that vLLM's processes inherit. One that the user has set is left alone."""

import os

from ...common.config.schema import ModelConfig
from ...common.loopback import LOOPBACK, loopback_variables

# A socket's path holds about 104 bytes, and vLLM names each with a UUID.
MAX_SOCKET_FOLDER_LENGTH = 60


def prepare_environment(config: ModelConfig) -> None:
    # llguidance's own messages quote the output.
    variables = {"VLLM_NO_USAGE_STATS": "1", "LLGUIDANCE_LOG_LEVEL": "0"}
    if 0 < len(config.scratch_dir) <= MAX_SOCKET_FOLDER_LENGTH:
        variables["VLLM_RPC_BASE_PATH"] = config.scratch_dir
    if not spans_nodes(config):
        variables |= {"VLLM_HOST_IP": LOOPBACK, **loopback_variables()}
    for name, value in variables.items():
        os.environ.setdefault(name, value)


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
