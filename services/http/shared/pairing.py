"""The fields with which a router pairs a prefill with a decode. They name hosts to connect to."""

from typing import Annotated, Any, TypeVar

from msgspec import Meta

from ....common.engine.disaggregation import Bootstrap, Disaggregation, KvTransfer, for_sibling
from ....common.errors import InvalidRequest
from ....common.pipeline.request import Output
from .body import Body
from .wire import JsonObject

T = TypeVar("T")
Host = Annotated[str, Meta(pattern=r"^[\w.:\[\]-]{1,255}\Z")]
Port = Annotated[int, Meta(ge=1, le=65535)]
Room = Annotated[int, Meta(ge=0, le=2**63 - 1)]


class PairingBody(Body, kw_only=True):
    """smg sends a list for a batch, with the same host and port all through."""

    kv_transfer_params: dict[str, Any] = {}
    bootstrap_host: Host | list[Host] = []
    bootstrap_port: Port | list[Port | None] = []
    bootstrap_room: Room | list[Room] = []

    def read_pairing(self, first_sequence: int) -> Disaggregation | None:
        """For the request that begins with this one of the body's sequences."""
        host, room = _first(self.bootstrap_host), _first(self.bootstrap_room)
        port = _first(self.bootstrap_port)
        if (host, port, room) == (None, None, None):
            return KvTransfer(self.kv_transfer_params) if self.kv_transfer_params else None
        if host is None or room is None or self.kv_transfer_params:
            raise InvalidRequest(
                "bootstrap_host and bootstrap_room go together, bootstrap_port goes with them, and "
                "kv_transfer_params does not; send the fields of the worker's own engine"
            )
        return for_sibling(Bootstrap(host, port, room), first_sequence)


def write_pairing(lasts: list[Output]) -> JsonObject:
    """What a prefill adds to its reply. A reply has room for only one sequence's cache."""
    params = lasts[0].kv_transfer_params
    return {"kv_transfer_params": params} if params and len(lasts) == 1 else {}


def _first(value: T | list[T]) -> T | None:
    return next(iter(value), None) if isinstance(value, list) else value
