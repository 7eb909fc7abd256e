# pyright: reportMissingImports=false
"""vLLM's worker for a CPU, mended for several ranks."""

import os
from pathlib import Path

from vllm.v1.worker.cpu_worker import CPUWorker


class Worker(CPUWorker):
    def determine_available_memory(self) -> int:
        """vLLM calls this on every rank, once all have met."""
        # The ranks have mapped these by now, and one that is killed would leave its own behind.
        for segment in Path("/dev/shm").glob(f"{os.environ['VLLM_DIST_IDENT']}-*-cpushm*"):
            segment.unlink(missing_ok=True)
        available = super().determine_available_memory()
        is_pipeline = self.parallel_config.pipeline_parallel_size > 1
        if is_pipeline and self.model_runner.intermediate_tensors is None:
            # Eager mode skips the warm-up, and nothing else allocates a later stage's input.
            self.model_runner.profile_run()
        return available
