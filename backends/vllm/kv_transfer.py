"""A request's part in vLLM's split of prefill from decode, as its connector wants it."""

import logging
from array import array
from typing import Annotated, Any

import msgspec
import xxhash
from msgspec import Meta, Struct

from ...common.config.schema import Natural
from ...common.engine import GenerateRequest
from ...common.engine.disaggregation import KvTransfer
from ...common.errors import InvalidRequest

log = logging.getLogger(__name__)

Size = Annotated[int, Meta(ge=1, le=1024)]

OFFER = {"do_remote_decode": True, "do_remote_prefill": False}
PROMPT_KEY = "enginebay_prompt"


class NixlSource(Struct):
    """What NIXL's decode reads unchecked, in the process that serves every request."""

    remote_block_ids: Annotated[list[list[Natural]], Meta(min_length=1)]
    remote_engine_id: str
    remote_request_id: str
    remote_host: str
    remote_port: Annotated[int, Meta(ge=1, le=65535)]
    tp_size: Size
    pp_size: Size = 1
    dcp_size: Size = 1


class KvConnector:
    def __init__(self, kv_transfer_config: Any) -> None:
        self._role = kv_transfer_config.kv_role
        self._is_nixl = kv_transfer_config.kv_connector == "NixlConnector"

    def params_for(self, request: GenerateRequest) -> dict[str, Any] | None:
        if not isinstance(request.disaggregation, KvTransfer):
            # smg cannot learn a connector's name over HTTP, so it only asks for a single token.
            is_prefill = self._role == "kv_producer" and request.sampling.max_tokens == 1
            return dict(OFFER) if is_prefill and self._is_nixl else None
        params = dict(request.disaggregation.params)
        for key, role in ("do_remote_decode", "kv_consumer"), ("do_remote_prefill", "kv_producer"):
            if params.get(key) and self._role == role:
                raise InvalidRequest(
                    f"kv_transfer_params has {key}, but this worker is a {role}; send it to the "
                    "other half"
                )
        if self._is_nixl and (params.get("do_remote_prefill") or params.get("remote_block_ids")):
            try:
                msgspec.convert(params, NixlSource)
            except msgspec.ValidationError as error:
                raise InvalidRequest(
                    f"kv_transfer_params is not valid ({error}); pass on the prefill's, unchanged"
                ) from None
        # vLLM would take the cache of any prompt for this one's. The halves can differ, as when a
        # template writes the time.
        if params.pop(PROMPT_KEY, None) not in (None, _digest(request)):
            log.warning("the prefill read another prompt, so the decode reads its own again")
            return None
        is_scored = request.sampling.prompt_logprobs is not None  # A cache holds no logits.
        return None if is_scored and params.get("do_remote_prefill") else params


def sign(params: dict[str, Any] | None, request: GenerateRequest) -> dict[str, Any] | None:
    """A prefill's answer, with the prompt that it is good for."""
    return params and params | {PROMPT_KEY: _digest(request)}


def _digest(request: GenerateRequest) -> str:
    digest = xxhash.xxh3_128(
        repr((request.adapter, [item.digest for item in request.media])).encode()
    )
    digest.update(request.embeddings.data if request.embeddings else array("I", request.token_ids))
    return digest.hexdigest()
