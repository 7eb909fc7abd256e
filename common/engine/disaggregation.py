"""A request's part in a split of prefill from decode. Each engine pairs the halves its own way."""

from typing import Any, ClassVar, Literal

from msgspec import Struct
from msgspec.structs import replace

from .features import Feature


class Phase(Struct, frozen=True, kw_only=True, tag=True):
    """TensorRT-LLM's."""

    feature: ClassVar = Feature.DISAGGREGATION

    request_type: Literal["context_and_generation", "context_only", "generation_only"]
    context_request_id: str = ""
    first_token_ids: tuple[int, ...] = ()
    opaque_state: bytes = b""


class KvTransfer(Struct, frozen=True, tag=True):
    """vLLM's: the prefill answers with `Step.kv_transfer_params`, and the decode is given those."""

    feature: ClassVar = Feature.KV_TRANSFER

    params: dict[str, Any]


class Bootstrap(Struct, frozen=True, tag=True):
    """SGLang's: both halves run at once, and meet in a room on the prefill's bootstrap server."""

    feature: ClassVar = Feature.BOOTSTRAP

    host: str
    port: int | None
    room: int


Disaggregation = Phase | KvTransfer | Bootstrap


def for_sibling(part: Disaggregation | None, index: int) -> Disaggregation | None:
    """Each sequence needs a room of its own. Both halves count on from the random first one."""
    return replace(part, room=(part.room + index) % 2**63) if isinstance(part, Bootstrap) else part
