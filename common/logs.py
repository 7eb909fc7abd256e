"""Logging to stderr. It is set through the environment, so the engine's process follows suit."""

import json
import logging
import os
from datetime import UTC, datetime

from .errors import EnginebayError

LEVEL_VARIABLE = "ENGINEBAY_LOG_LEVEL"
FORMAT_VARIABLE = "ENGINEBAY_LOG_FORMAT"

# Names and ids come from callers, and must not be able to forge a line or steer a terminal.
CONTROL_CHARACTERS = {code: f"\\x{code:02x}" for code in (*range(0x20), *range(0x7F, 0xA0))}


class TextFormatter(logging.Formatter):
    def formatMessage(self, record: logging.LogRecord) -> str:
        fields = "".join(f" {key}={value}" for key, value in _fields(record).items())
        line = f"{self.formatTime(record)} {record.levelname} {record.message}{fields}"
        return line.translate(CONTROL_CHARACTERS)


class JsonFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        entry = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "message": record.getMessage(),
            **_fields(record),
        }
        if record.exc_info:
            entry["traceback"] = self.formatException(record.exc_info)
        return json.dumps(entry)


def configure_logging() -> None:
    """Our own loggers follow the chosen level; libraries speak up from warnings on."""
    handler = logging.StreamHandler()
    is_json = os.environ.get(FORMAT_VARIABLE) == "json"
    handler.setFormatter(JsonFormatter() if is_json else TextFormatter())
    logging.basicConfig(level=logging.WARNING, handlers=[handler])
    logging.getLogger("enginebay").setLevel(os.environ.get(LEVEL_VARIABLE, "info").upper())


def log_refusal(error: EnginebayError, status: object) -> None:
    """Once a request has been admitted, its own line has the cause."""
    if not error.is_logged:
        fields = {"status": status, "cause": error.cause}
        logging.getLogger("enginebay.requests").info("refused", extra={"fields": fields})


def _fields(record: logging.LogRecord) -> dict[str, object]:
    """What was passed as `extra={"fields": ...}`."""
    return vars(record).get("fields", {})
