# pyright: reportMissingImports=false
"""Starts SGLang's Engine, and turns a failed start into a `LoadError` that has its cause."""

import logging
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from multiprocessing import resource_tracker
from pathlib import Path
from typing import Any

from sglang.srt.entrypoints.engine import Engine
from sglang.srt.managers.load_snapshot import shm_path_for

from ...common.errors import LoadError
from .patches import processors
from .patches.guest import guest_engine_class
from .scheduler import SchedulerMain


def launch(server_args: Any, main: SchedulerMain) -> Engine:
    """Block until the model is loaded. The calling thread must outlive the engine, since Linux
    kills the schedulers when it ends."""
    engine_class = guest_engine_class(main)
    processors.install(main.config.checkpoint.hf_config.get("model_type"))
    try:
        with _keeping_loggers(server_args.log_level), _temporary_files_in(main.config.scratch_dir):
            engine = engine_class(server_args=server_args)
    except Exception as error:
        if isinstance(error, ImportError):
            raise
        cause = main.reports.read_failure() or f"{type(error).__name__}: {error}"
        raise LoadError(f"SGLang could not load the model: {cause}") from error
    # The gauges and a balancer read these load reports, and SGLang leaves the file behind.
    if (loads := Path(shm_path_for(engine.port_args.instance_id))).exists():
        resource_tracker.register(f"/{loads.name}", "shared_memory")
    return engine


@contextmanager
def _keeping_loggers(sglang_level: str) -> Iterator[None]:
    logging.getLogger("sglang").setLevel(sglang_level.upper())
    root = logging.getLogger()
    handlers, level = root.handlers[:], root.level
    try:
        yield
    finally:
        root.handlers = handlers
        root.setLevel(level)


@contextmanager
def _temporary_files_in(folder: str) -> Iterator[None]:
    """SGLang never removes its sockets."""
    previous, tempfile.tempdir = tempfile.tempdir, folder
    try:
        yield
    finally:
        tempfile.tempdir = previous
