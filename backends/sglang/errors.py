"""SGLang's failures as ours. It raises them or ends a stream with them, with an HTTP status."""

from http import HTTPStatus

from ...common.errors import EnginebayError, EngineError, InvalidRequest, Overloaded

MAX_MESSAGE_LENGTH = 1000  # Some quote the whole grammar.


def from_status(status: int | None, message: str | None) -> EnginebayError:
    message = (message or "the request was aborted")[:MAX_MESSAGE_LENGTH]
    if message.startswith("Grammar accept_token failed"):
        reason = message.partition(": ")[2]
        return InvalidRequest(f"the grammar could not be followed; simplify it ({reason})")
    if status == HTTPStatus.TOO_MANY_REQUESTS or "queue is full" in message:
        return Overloaded(f"SGLang refused the request: {message}")
    if status == HTTPStatus.BAD_REQUEST:
        return InvalidRequest(f"SGLang refused the request: {message}")
    return EngineError(f"SGLang failed the request: {message}")
