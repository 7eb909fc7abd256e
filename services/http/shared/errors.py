"""Errors that only HTTP has, and the JSON that each protocol's clients expect of any error."""

import asyncio
import logging
from typing import Any

from ....common.errors import EnginebayError, Interrupted, InvalidRequest, PromptTooLong, WrongModel
from ....common.logs import log_refusal

log = logging.getLogger(__name__)


class Unauthorized(EnginebayError):
    http_status = 401


class NotFound(EnginebayError):
    http_status = 404


class ThreadNotFound(NotFound):
    """Anthropic's clients answer this by sending the whole conversation."""


class WrongMethod(InvalidRequest):
    http_status = 405


class BodyTooLarge(InvalidRequest):
    http_status = 413


OPENAI_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}
OPENAI_CODES = {
    Unauthorized: "invalid_api_key",
    WrongModel: "model_not_found",
    PromptTooLong: "context_length_exceeded",
}
ANTHROPIC_TYPES = OPENAI_TYPES | {404: "not_found_error", 413: "request_too_large"}


def translate(error: BaseException) -> EnginebayError:
    """What the client is told of any exception. The log gets its cause, or a bug's details."""
    if isinstance(error, EnginebayError):
        log_refusal(error, error.http_status)
        return error
    if isinstance(error, asyncio.CancelledError):
        return Interrupted("the server stopped before this request finished")
    log.error("a request hit a bug", exc_info=error)
    return EnginebayError(f"internal error: {type(error).__name__}; see the server's log")


def openai_error(error: EnginebayError) -> dict[str, Any]:
    status = error.http_status
    kind = OPENAI_TYPES.get(status, "invalid_request_error" if status < 500 else "server_error")
    code = OPENAI_CODES.get(type(error))
    return {"error": {"message": str(error), "type": kind, "param": None, "code": code}}


def anthropic_error(error: EnginebayError) -> dict[str, Any]:
    status = error.http_status
    kind = ANTHROPIC_TYPES.get(status, "invalid_request_error" if status < 500 else "api_error")
    # This shape has no code, so its clients recognise an overflow by these words.
    prefix = "prompt is too long: " if isinstance(error, PromptTooLong) else ""
    body: dict[str, Any] = {"type": kind, "message": f"{prefix}{error}"}
    if isinstance(error, ThreadNotFound):
        body["details"] = {"error_code": "thread_not_found"}
    return {"type": "error", "error": body}
