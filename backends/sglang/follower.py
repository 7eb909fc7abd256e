"""SGLang's ranks on a node other than the first."""

import os

from ...common.config.schema import ModelConfig
from .launch import launch
from .scheduler import SchedulerMain
from .server_args import build_server_args


def start_ranks(config: ModelConfig) -> list[int]:
    # Otherwise SGLang never returns, ignores SIGTERM, and opens a port for health checks.
    os.environ["SGLANG_BLOCK_NONZERO_RANK_CHILDREN"] = "0"
    return launch(build_server_args(config), SchedulerMain(config)).get_all_child_pids()
