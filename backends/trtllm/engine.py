"""Starts TensorRT-LLM. Importing it starts MPI, so the environment is prepared first."""

import os

from ...common.config.schema import ModelConfig
from ...common.engine import Engine
from ...common.errors import LoadError
from ...common.loopback import loopback_variables

MPI_INTERFACE_VARIABLES = ("OMPI_MCA_oob_tcp_if_include", "OMPI_MCA_btl_tcp_if_include")


async def start(config: ModelConfig) -> Engine:
    if config.checkpoint.task != "generate":
        raise LoadError(
            f"TensorRT-LLM only generates text, and this model's task is {config.checkpoint.task}; "
            "use the transformers or vllm engine"
        )
    os.environ.setdefault("TRTLLM_NO_USAGE_STATS", "1")
    if not _spans_nodes(config):
        for name, value in loopback_variables(*MPI_INTERFACE_VARIABLES).items():
            os.environ.setdefault(name, value)

    from .adapter import load

    return load(config)


def _spans_nodes(config: ModelConfig) -> bool:
    """Whether there may be peers on other machines, which must be able to connect."""
    has_launcher = os.environ.get("TLLM_SPAWN_PROXY_PROCESS") == "1"  # trtllm-llmapi-launch
    args = config.engine_args
    return has_launcher or any(map(args.get, ("cache_transceiver_config", "orchestrator_type")))
