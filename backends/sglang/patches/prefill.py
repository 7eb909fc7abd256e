# pyright: reportMissingImports=false
"""A vision model that SGLang runs through transformers prefills one request at a time.

That fallback kills the scheduler on a batch whose images differ in their tile counts.
"""

from collections.abc import Callable

from sglang.srt.configs.model_config import ModelImpl
from sglang.srt.managers.scheduler import Scheduler
from sglang.srt.model_loader.utils import get_resolved_model_impl
from sglang.srt.runtime_context import get_context

from .hooks import around


def install() -> None:
    around(Scheduler, "run_event_loop")(_run_event_loop)


def _run_event_loop(run: Callable[..., None], self: Scheduler) -> None:
    config = self.model_config
    if config.is_multimodal and get_resolved_model_impl(config) == ModelImpl.TRANSFORMERS:
        get_context().override("enginebay", prefill_max_requests=1)
    run(self)
