# pyright: reportMissingImports=false
"""Reads vLLM's load from the statistics that its schedulers send with each step."""

from typing import Any

from vllm.v1.metrics.loggers import StatLoggerBase
from vllm.v1.metrics.stats import SchedulerStats

from ...common.engine.reports import Usage


class RankLogger(StatLoggerBase):
    def __init__(self, vllm_config: Any, engine_index: int = 0) -> None:
        self.latest = SchedulerStats()

    def record(self, scheduler_stats: SchedulerStats | None, *_: Any, **__: Any) -> None:
        self.latest = scheduler_stats or self.latest

    def log_engine_initialized(self) -> None:
        pass


class UsageMeter:
    def __init__(self) -> None:
        self._ranks: list[RankLogger] = []

    def add_rank(self, vllm_config: Any, engine_index: int) -> RankLogger:
        """vLLM calls this for each data-parallel rank."""
        self._ranks.append(RankLogger(vllm_config, engine_index))
        return self._ranks[-1]

    def read(self, cache_config: Any) -> Usage | None:
        if not (self._ranks and cache_config.num_gpu_blocks):
            return None
        stats = [rank.latest for rank in self._ranks]
        return Usage(
            sum(each.num_running_reqs for each in stats),
            cache_config.num_gpu_blocks,
            cache_config.block_size,
            sum(each.kv_cache_usage for each in stats) / len(stats),
        )
