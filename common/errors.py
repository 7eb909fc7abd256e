"""Errors that know whose fault they are, and their status on each protocol.

EnginebayError              INTERNAL             500
├─ InvalidRequest           INVALID_ARGUMENT     400   the caller's mistake
│  ├─ PromptTooLong         INVALID_ARGUMENT     400   it does not fit the model's context
│  ├─ SchemaViolation       INVALID_ARGUMENT     400   the output broke an unenforceable rule
│  └─ Unsupported           INVALID_ARGUMENT     400   fine elsewhere, but not on this engine
├─ WrongModel               NOT_FOUND            404
├─ Forbidden                PERMISSION_DENIED    403
├─ Overloaded               RESOURCE_EXHAUSTED   429
├─ NotLoaded                FAILED_PRECONDITION  503
├─ LoadError                INVALID_ARGUMENT     500   LoadModel reports it as success=false
│  ├─ HubUnavailable        INVALID_ARGUMENT     500   the hub did not answer, or refused
│  └─ NotServed             INVALID_ARGUMENT     500   a kind of model for LocalAI's own backends
├─ Interrupted              ABORTED              503   the model was unloaded under the request
│  └─ FilesChanged          UNAVAILABLE          503   it is being loaded again, from new files
├─ EngineError              INTERNAL             500   one request failed; the engine lives
└─ EngineDead               UNAVAILABLE          503   the engine died under the request
"""

import re
from typing import ClassVar

_QUOTED = re.compile(r"""(?<!\w)(['"])((?:\\.|(?!\1).)*+)\1?""", re.DOTALL)
_SHORT_NAME = re.compile(r"[\w./:\[\]-]{0,32}")


class EnginebayError(Exception):
    grpc_status: ClassVar[str] = "INTERNAL"
    http_status: ClassVar[int] = 500
    is_logged = False

    @property
    def cause(self) -> str:
        """The message for the log, without what it quotes of the request.

        A message has such text in quotes, or after a colon. A short name in quotes is kept.
        """
        text = _QUOTED.sub(
            lambda q: q[0] if _SHORT_NAME.fullmatch(q[2]) else "'...'", str(self)[:2000]
        )
        first, *rest = text.split(": ")
        is_label = rest and " " not in first  # As in "Images[2]: it is too large".
        return (f"{first}: {rest[0]}" if is_label else first)[:400]


class InvalidRequest(EnginebayError):
    grpc_status = "INVALID_ARGUMENT"
    http_status = 400


class PromptTooLong(InvalidRequest):
    pass


class SchemaViolation(InvalidRequest):
    pass


class Unsupported(InvalidRequest):
    pass


class WrongModel(EnginebayError):
    grpc_status = "NOT_FOUND"
    http_status = 404


class Forbidden(EnginebayError):
    grpc_status = "PERMISSION_DENIED"
    http_status = 403


class Overloaded(EnginebayError):
    grpc_status = "RESOURCE_EXHAUSTED"
    http_status = 429


class NotLoaded(EnginebayError):
    grpc_status = "FAILED_PRECONDITION"
    http_status = 503


class LoadError(EnginebayError):
    grpc_status = "INVALID_ARGUMENT"


class HubUnavailable(LoadError):
    pass


class NotServed(LoadError):
    def __init__(self, reason: str) -> None:
        super().__init__(reason)
        self.reason = reason

    def __str__(self) -> str:
        return f"{self.reason}; keep this model on one of LocalAI's own backends"


class Interrupted(EnginebayError):
    grpc_status = "ABORTED"
    http_status = 503


class FilesChanged(Interrupted):
    grpc_status = "UNAVAILABLE"


class EngineError(EnginebayError):
    pass


class EngineDead(EnginebayError):
    grpc_status = "UNAVAILABLE"
    http_status = 503
