# pyright: reportMissingImports=false
"""The entry point of each scheduler process. It installs the patches, then runs SGLang's own."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from sglang.srt.managers.scheduler import run_scheduler_process

from ...common.config.schema import ModelConfig
from .patches import context, detokenizer, embeddings, grammar, logprobs, pooling, prefill, stop
from .patches.reports import Reports
from .settings import is_single_node


@dataclass(frozen=True, slots=True)
class SchedulerMain:
    """Pickled to every rank, and called there."""

    config: ModelConfig

    @property
    def reports(self) -> Reports:
        return Reports(Path(self.config.scratch_dir))

    def __call__(self, server_args: Any, port_args: Any, *args: Any, **kwargs: Any) -> None:
        with self.reports.recording_failure():
            self._install_patches()
        placement = {"nnodes": server_args.nnodes, "dist_init_addr": server_args.dist_init_addr}
        if is_single_node(placement):
            # torch's TCP store listens on every interface. Ranks that meet share this port number.
            rendezvous = Path(self.config.scratch_dir, f"rendezvous-{port_args.nccl_port}")
            os.environ.setdefault("SGLANG_DISTRIBUTED_INIT_METHOD_OVERRIDE", f"file://{rendezvous}")
        run_scheduler_process(server_args, port_args, *args, **kwargs)

    def _install_patches(self) -> None:
        checkpoint = self.config.checkpoint
        self.reports.install()
        detokenizer.install()
        context.install(generates=checkpoint.task == "generate")
        if checkpoint.task == "generate":
            stop.install()
            logprobs.install()
            grammar.install(self.config)
            embeddings.install()
            prefill.install()
        elif checkpoint.task == "embed":
            pooling.pool_as(checkpoint.pooling)
        elif checkpoint.task == "classify_tokens":
            pooling.classify_every_token()
