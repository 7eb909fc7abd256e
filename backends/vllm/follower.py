# pyright: reportMissingImports=false
"""vLLM's ranks on a node other than the first: `vllm serve --headless`, with our arguments."""

from typing import Any

from vllm.usage.usage_lib import UsageContext
from vllm.utils.network_utils import get_tcp_uri
from vllm.v1.engine.utils import CoreEngineProcManager
from vllm.v1.executor import Executor
from vllm.v1.executor.multiproc_executor import MultiprocExecutor

from ...common.config.schema import ModelConfig
from ...common.errors import LoadError
from .arguments import build_args, read_user_args
from .environment import prepare_environment
from .logs import FailureLog

_owners: list[Any] = []
"""vLLM ends the ranks when their owner is collected."""


def start_ranks(config: ModelConfig) -> list[int]:
    user_args = read_user_args(config)
    prepare_environment(config)
    failures = FailureLog(config.scratch_dir, user_args.get("log_level"))
    args = build_args(config, user_args, {})
    try:
        vllm_config = args.create_engine_config(UsageContext.OPENAI_API_SERVER, headless=True)
        if vllm_config.parallel_config.node_rank_within_dp:
            return _start_workers(vllm_config)
        return _start_replicas(vllm_config)
    except Exception as error:
        cause = failures.cause() or f"{type(error).__name__}: {error}"
        raise LoadError(f"vLLM could not start this node's ranks: {cause}") from error


def _start_workers(vllm_config: Any) -> list[int]:
    """Tensor or pipeline ranks of a replica that is scheduled on an earlier node."""
    _owners.append(executor := MultiprocExecutor(vllm_config, monitor_workers=False))
    return [worker.proc.pid for worker in executor.workers]


def _start_replicas(vllm_config: Any) -> list[int]:
    parallel = vllm_config.parallel_config
    count, first = parallel.data_parallel_size_local, parallel.data_parallel_rank
    front = get_tcp_uri(parallel.data_parallel_master_ip, parallel.data_parallel_rpc_port)
    executor = Executor.get_class(vllm_config)
    keeps_stats = True  # For the first node's gauges. Releases name this parameter differently.
    manager = CoreEngineProcManager(
        count, first, 0, vllm_config, False, front, executor, keeps_stats
    )
    _owners.append(manager)
    return [process.pid for process in manager.processes]
