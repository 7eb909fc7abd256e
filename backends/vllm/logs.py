"""Gives vLLM's processes our log format, and learns from their logs why the engine failed.

When the engine's core fails, at load or later, its client is told only to "see the root cause
above". The log is the one place where the exception leaves that process.
"""

import json
import logging
import os
from pathlib import Path

from ...common.logs import FORMAT_VARIABLE, JsonFormatter, TextFormatter

CONFIG_VARIABLE = "VLLM_LOGGING_CONFIG_PATH"
FATAL_LOGGERS = ("vllm.v1.engine.core", "vllm.v1.engine.async_llm", "vllm.v1.executor")


class FailureHandler(logging.Handler):
    """Writes down the first exception that any process logs: the later ones follow from it."""

    def __init__(self, path: str) -> None:
        super().__init__(logging.ERROR)
        self._path = Path(path)

    def emit(self, record: logging.LogRecord) -> None:
        error = record.exc_info[1] if record.exc_info else None
        if error is None or type(error).__name__ == "EngineDeadError":
            return
        if self._path.parent.is_dir() and not self._path.exists():
            self._path.write_text(f"{type(error).__name__}: {error}")


class FailureLog:
    def __init__(self, folder: str, level: str | None) -> None:
        self._path = Path(folder, "vllm-failure.txt")
        config_path = Path(folder, "vllm-logging.json")
        level = level or os.environ.get("VLLM_LOGGING_LEVEL", "WARNING").upper()
        config_path.write_text(json.dumps(self._logging_config(level)))
        os.environ.setdefault(CONFIG_VARIABLE, str(config_path))

    def cause(self) -> str | None:
        return self._path.read_text() if self._path.exists() else None

    def _logging_config(self, level: str) -> dict[str, object]:
        formatter = JsonFormatter if os.environ.get(FORMAT_VARIABLE) == "json" else TextFormatter
        return {
            "version": 1,
            "disable_existing_loggers": False,
            "formatters": {"ours": {"()": _import_path(formatter)}},
            "handlers": {
                "stderr": {"class": "logging.StreamHandler", "formatter": "ours"},
                "failure": {"()": _import_path(FailureHandler), "path": str(self._path)},
            },
            "loggers": {
                "vllm": {"handlers": ["stderr"], "level": level, "propagate": False},
                "vllm.v1.metrics": {"level": "INFO"},  # Silent unless statistics are on.
                "vllm.v1.structured_output": {"level": "CRITICAL"},  # Its errors quote the output.
                **{name: {"handlers": ["failure"]} for name in FATAL_LOGGERS},
            },
        }


def _import_path(cls: type) -> str:
    return f"{cls.__module__}.{cls.__name__}"
