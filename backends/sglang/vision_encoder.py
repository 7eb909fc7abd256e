# pyright: reportMissingImports=false
"""Implements `Engine` on SGLang's vision encoder, `MMEncoder`. This process is its rank 0."""

import asyncio
import io
import itertools
import multiprocessing
import multiprocessing.connection
import tempfile
import threading
from collections.abc import Sequence
from multiprocessing.process import BaseProcess
from typing import Any

import torch
import zmq
from PIL import Image
from sglang.srt.disaggregation.encoder.server import MMEncoder, launch_encoder
from sglang.srt.managers.io_struct import async_sock_send, wrap_as_pickle
from sglang.srt.multimodal.modality import Modality
from sglang.srt.runtime_context import get_parallel, publish

from ...common.config.schema import ModelConfig
from ...common.engine import Engine, EngineInfo, Feature
from ...common.engine.tensor import Tensor
from ...common.engine.vision import EncodeRequest, ImageEmbedding, RemoteWrite
from ...common.errors import EngineError, LoadError
from ..shared.exits import exit_because
from ..shared.tensors import dtype_name, from_torch
from ..shared.versions import installed_version
from .errors import from_status
from .server_args import build_server_args


async def start(config: ModelConfig) -> Engine:
    scratch_dir = config.scratch_dir or tempfile.mkdtemp()
    try:
        server_args = build_server_args(config, encoder_only=True)
        publish(server_args, role="encoder")
        if get_parallel().nnodes > 1 or get_parallel().dp_size > 1:
            raise LoadError(
                "an encoder is one replica on one machine; "
                "start more encoders in place of nnodes or data_parallel_size"
            )
        # torch's TCP store would listen on every interface.
        rendezvous = f"file://{scratch_dir}/rendezvous"
        inboxes = [f"ipc://{scratch_dir}/{rank}" for rank in range(1, get_parallel().tp_size)]
        _start_ranks(server_args, inboxes, rendezvous, scratch_dir)
        return SGLangEncoder(MMEncoder(server_args, dist_init_method=rendezvous), inboxes)
    except (ValueError, RuntimeError, OSError) as error:
        raise LoadError(f"SGLang could not load the encoder: {error}") from error


class SGLangEncoder(Engine):
    def __init__(self, encoder: Any, inboxes: Sequence[str]) -> None:
        self._encoder = encoder
        self._ids = map(str, itertools.count())
        self._ranks = [encoder.context.socket(zmq.PUSH) for _ in inboxes]
        for socket, inbox in zip(self._ranks, inboxes, strict=True):
            socket.connect(inbox)
        model_config = encoder.model_config
        transfers = {Feature.MOONCAKE} if encoder.use_mooncake else set()
        self.info = EngineInfo(
            version=installed_version("sglang") or "unknown",
            features=frozenset({Feature.ENCODE_IMAGES, *transfers}),
            context_length=model_config.context_len,
            vocab_size=model_config.vocab_size,
            hidden_size=model_config.hidden_size,
            device=str(encoder.device),
            dtype=dtype_name(model_config.dtype),
            memory={"weights": sum(weight.nbytes for weight in encoder.model.parameters())},
        )

    async def encode_images(self, request: EncodeRequest) -> list[ImageEmbedding]:
        # SGLang fuses a batch of requests, and slices the result for each. So each is one image.
        requests = [
            {"req_id": next(self._ids), "num_parts": 1, "part_idx": 0, "mm_items": [file]}
            for file in await asyncio.to_thread(lambda: list(map(_as_png, request.images)))
        ]
        # A rank that stopped halfway would leave the others in a collective for ever.
        return await asyncio.shield(self._encode_on_all_ranks(requests))

    async def write_remote(self, request: RemoteWrite) -> None:
        await asyncio.to_thread(self._write, request)

    async def _encode_on_all_ranks(self, requests: list[dict[str, Any]]) -> list[ImageEmbedding]:
        encoder = self._encoder
        order = {"type": "batch_encode", "requests": requests, "modality": Modality.IMAGE.name}
        try:
            async with encoder.encode_dispatch_lock:
                for socket in self._ranks:
                    await async_sock_send(socket, wrap_as_pickle(order))
                await encoder.batch_encode(requests, Modality.IMAGE)
            return [_read(encoder.req_states[each["req_id"]].embedding_data) for each in requests]
        finally:
            for each in requests:
                await encoder.release_request(each["req_id"])

    def _write(self, request: RemoteWrite) -> None:
        mooncake = self._encoder.engine
        buffer = torch.frombuffer(bytearray(request.data), dtype=torch.uint8)
        mooncake.register(buffer.data_ptr(), buffer.nbytes)
        try:
            status = mooncake.transfer_sync(
                request.session_id, buffer.data_ptr(), request.buffer_address, buffer.nbytes
            )
        finally:
            mooncake.deregister(buffer.data_ptr())
        if status < 0:
            raise EngineError(f"Mooncake's transfer failed with the status {status}")


def _start_ranks(
    server_args: Any, inboxes: Sequence[str], rendezvous: str, scratch_dir: str
) -> None:
    spawn = multiprocessing.get_context("spawn")
    ranks = [
        spawn.Process(target=launch_encoder, args=(server_args, inbox, rendezvous, n), daemon=True)
        for n, inbox in enumerate(inboxes, 1)
    ]
    for rank in ranks:
        rank.start()
    if ranks:
        threading.Thread(target=_exit_with_first, args=(ranks, scratch_dir), daemon=True).start()


def _exit_with_first(ranks: Sequence[BaseProcess], scratch_dir: str) -> None:
    """Rank 0 may be blocked in a collective with the lost rank, so only a thread can act."""
    multiprocessing.connection.wait([rank.sentinel for rank in ranks])
    exit_because(scratch_dir, "a rank of SGLang's encoder has exited")


def _as_png(image: Tensor) -> bytes:
    file = io.BytesIO()
    Image.fromarray(image.to_numpy()).save(file, "PNG", compress_level=0)
    return file.getvalue()


def _read(data: Any) -> ImageEmbedding:
    if data.error_msg is not None:
        raise from_status(data.error_code, data.error_msg)
    (grid,) = torch.as_tensor(data.grid_dim).tolist()
    sizes = vars(data).get("original_image_sizes")
    size = None if sizes is None else torch.as_tensor(sizes[0]).tolist()
    return ImageEmbedding(from_torch(data.embedding), grid, size)
