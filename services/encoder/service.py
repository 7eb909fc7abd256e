"""The `SglangEncoder` servicer.

Its stubs clash with SGLang's own if one process imports both. SGLang runs only in the engine's
process, and this module only in the front.
"""

import asyncio
import functools
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any
from weakref import WeakKeyDictionary

import grpc
from smg_grpc_proto.generated import sglang_encoder_pb2 as pb

from ...common.config.destinations import Allowlist, IPAddress, read_ip
from ...common.engine import Feature, PromptInfo
from ...common.engine.vision import RemoteWrite
from ...common.errors import EnginebayError, Interrupted, InvalidRequest
from ..grpc.rpc import add_service, peer_host
from ..hosting.host import ModelHost
from .exchange import Exchange, Messages
from .frames import Frames, Part, embedding_frames, error_frames
from .push import Pusher

if TYPE_CHECKING:
    from ...common.pipeline.model import Model

SERVICE = pb.DESCRIPTOR.services_by_name["SglangEncoder"]
MAX_ID_CHARS = 1024
MAX_RANKS = 1024


def add_encoder(server: grpc.aio.Server, host: ModelHost) -> str:
    return add_service(server, SERVICE, EncoderServicer(host), host)


class EncoderState:
    """What an encoder keeps for as long as its model is loaded."""

    def __init__(self, model: "Model") -> None:
        from .embedder import Embedder  # It imports Pillow, which must not delay the start.

        self.allowlist = Allowlist.parse(model.config.options.encoder_destinations)
        self.pusher = Pusher(model.config.options.encoder_send_timeout)
        self.exchange = Exchange(model.config, self.pusher)
        self.embedder = Embedder(model.config, model.engine, model.budget.media)


class EncoderServicer:
    def __init__(self, host: ModelHost) -> None:
        self._host = host
        self._states = WeakKeyDictionary["Model", EncoderState]()

    async def Encode(self, request: pb.EncodeRequest, context: Any) -> pb.EncodeResponse:
        """Encode the images. Push the result to the given ports, or keep it until it is claimed."""
        model, state = self._find_state(request.req_id)
        part = _read_part(request)
        if request.embedding_port:
            host, caller = request.prefill_host, _caller(context)
            _check_ranks(len(request.embedding_port), "the length of embedding_port")
            named = {state.allowlist.admit(host, port, caller) for port in request.embedding_port}
            return await _encode(
                model, state, part, request.mm_items, lambda frames: [(d, frames) for d in named]
            )
        with state.exchange.encoding(part.req_id):
            offer = functools.partial(state.exchange.offer, part)
            return await _encode(model, state, part, request.mm_items, offer)

    async def SchedulerReceiveUrl(
        self, request: pb.SchedulerReceiveUrlRequest, context: Any
    ) -> pb.SchedulerReceiveUrlResponse:
        _, state = self._find_state(request.req_id)
        _check_ranks(request.receive_count, "receive_count")
        receiver = state.allowlist.admit_url(request.receive_url, _caller(context))
        due = state.exchange.register(request.req_id, receiver, request.receive_count)
        await state.pusher.push(due)
        return pb.SchedulerReceiveUrlResponse()

    async def Send(self, request: pb.SendRequest, context: Any) -> pb.SendResponse:
        """With a session, the bytes go through Mooncake and only the header through ZeroMQ."""
        model, state = self._find_state(request.req_id)
        caller = _caller(context)
        receiver = state.allowlist.admit(request.prefill_host, request.embedding_port, caller)
        is_mooncake = bool(request.session_id or request.buffer_address)
        if is_mooncake:
            model.validator.require(Feature.MOONCAKE, "session_id")
            # A session is the HOST:PORT that Mooncake will connect to.
            state.allowlist.admit_url(request.session_id, caller)
        for part, frames in state.exchange.claim(request.req_id).items():
            if is_mooncake and frames[1:]:
                write = RemoteWrite(frames[1], request.session_id, request.buffer_address)
                try:
                    await model.engine.write_remote(write)
                except BaseException as error:
                    if not isinstance(error, EnginebayError):
                        error = Interrupted("the Send call ended before its bytes were written")
                    report = error_frames(part, error, model.config.options)
                    state.pusher.push_later([(receiver, report)])
                    raise
            await state.pusher.push([(receiver, frames[:1] if is_mooncake else frames)])
        return pb.SendResponse()

    def _find_state(self, req_id: str) -> tuple["Model", EncoderState]:
        model = self._host.model
        model.validator.require(Feature.ENCODE_IMAGES)
        if not 0 < len(req_id) <= MAX_ID_CHARS:
            raise InvalidRequest(f"req_id must have 1 to {MAX_ID_CHARS} characters")
        if model not in self._states:
            self._states[model] = EncoderState(model)
        return model, self._states[model]


async def _encode(
    model: "Model",
    state: EncoderState,
    part: Part,
    items: Sequence[str],
    address: Callable[[Frames], Messages],
) -> pb.EncodeResponse:
    """A failure goes to the caller and also to the receivers, which would otherwise wait."""
    options = model.config.options
    try:
        with model.admit(part.req_id, "encode") as record:
            if not items:
                raise InvalidRequest("mm_items is empty; send at least one image")
            model.config.limits.check("max_media_items", len(items), "images")
            images, num_cached = await state.embedder.embed(items)
            record.prompt = PromptInfo(sum(image.rows.shape[0] for image in images), num_cached)
            frames = await asyncio.to_thread(embedding_frames, part, images, options)
            due = address(frames)
    except BaseException as error:
        if not isinstance(error, EnginebayError):
            error = Interrupted("the Encode call ended before its images were encoded")
        state.pusher.push_later(address(error_frames(part, error, options)))
        raise
    await state.pusher.push(due)
    return pb.EncodeResponse(
        embedding_size=len(frames[1]),
        embedding_len=record.prompt.num_tokens,
        embedding_dim=images[0].rows.shape[1],
    )


def _read_part(request: pb.EncodeRequest) -> Part:
    num_parts = request.num_parts or 1
    if not request.part_idx < num_parts <= MAX_RANKS:
        raise InvalidRequest(
            f"part_idx {request.part_idx} of num_parts {num_parts} is not valid; "
            f"count from 0, with at most {MAX_RANKS} parts"
        )
    return Part(request.req_id, num_parts, request.part_idx)


def _check_ranks(count: int, what: str) -> None:
    if not 0 < count <= MAX_RANKS:
        raise InvalidRequest(f"{what} must be from 1 to {MAX_RANKS}, not {count}")


def _caller(context: Any) -> IPAddress | None:
    return read_ip(peer_host(context))
