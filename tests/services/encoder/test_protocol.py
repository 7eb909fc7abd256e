"""The encoder's protocol, over real gRPC and ZeroMQ, with the real tower in this process."""

import asyncio
import contextlib
import functools
import http.server
import threading

import pytest
import torch
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import (
    ProtoReflectionDescriptorDatabase,
)
from msgspec.structs import replace
from smg_grpc_proto.generated import sglang_encoder_pb2 as pb

from enginebay.common.config.schema import ModelSpec
from enginebay.common.engine import Feature
from enginebay.common.errors import EngineError, LoadError
from enginebay.services.encoder.embedder import Embedder
from enginebay.services.encoder.service import SERVICE, add_encoder
from enginebay.services.grpc.rpc import Stub
from enginebay.services.localai.client import free_address
from tests.harness import Code, refused, run_server
from tests.services.encoder.support import data_uri, picture, png, reference_rows
from tests.services.router.support import serve_here

PICTURES = [picture(seed) for seed in range(6)]
ITEMS = [data_uri(image) for image in PICTURES]
ITEM_BYTES = 6 * 384 * 4
TOO_NARROW = data_uri(picture(0, 900, 2))


class Encoder:
    """A client that also sees, and can hold up, each batch that reaches the tower."""

    def __init__(self, stub, model):
        self.stub, self.model = stub, model
        self.batches = []
        self.may_run = asyncio.Event()
        self.may_run.set()
        self._encode_images, model.engine.encode_images = model.engine.encode_images, self._observe

    async def _observe(self, request):
        self.batches.append(len(request.images))
        await self.may_run.wait()
        return await self._encode_images(request)

    def encode(self, items=ITEMS[:1], req_id="r", **fields):
        request = pb.EncodeRequest(mm_items=items, req_id=req_id, **{"num_parts": 1} | fields)
        return self.stub.Encode(request, timeout=60)

    def register(self, url, count=1, req_id="r"):
        request = pb.SchedulerReceiveUrlRequest(req_id=req_id, receive_url=url, receive_count=count)
        return self.stub.SchedulerReceiveUrl(request, timeout=60)

    def send(self, rank, req_id="r", **fields):
        fields |= {"prefill_host": "127.0.0.1", "embedding_port": rank.port}
        return self.stub.Send(pb.SendRequest(req_id=req_id, **fields), timeout=60)


@pytest.fixture
async def start(qwen3):
    async def start(*options):
        spec = ModelSpec(model=qwen3, options=("task:encode_images", *options))
        return Encoder(*await stack.enter_async_context(serve_here(spec, add_encoder, SERVICE)))

    async with contextlib.AsyncExitStack() as stack:
        yield start


@pytest.fixture(scope="module")
def assert_embeds(qwen3):
    rows, grids = reference_rows(qwen3, PICTURES)

    def assert_embeds(message, *indices):
        assert (message.error_msg, message.modality) == (None, "image")
        assert message.grid_dim == [grids[index] for index in indices]
        expected = torch.cat([rows.chunk(len(PICTURES))[index] for index in indices])
        torch.testing.assert_close(message.embedding, expected, atol=1e-3, rtol=1e-3)

    return assert_embeds


async def until(condition):
    async with asyncio.timeout(30):
        while not condition():
            await asyncio.sleep(0.005)


async def test_the_real_server(qwen3, new_rank, assert_embeds):
    rank = new_rank()
    with run_server("--model", qwen3, "--encoder", engine="transformers") as server:
        stub = Stub(server.channel, SERVICE)
        padded = ITEMS[0] + " " * (60 << 20)  # Beyond the 50 MiB of the other servers.
        stub.Encode(pb.EncodeRequest(mm_items=[padded, ITEMS[1]], req_id="r", **rank.fields))
        assert_embeds(await rank.receive(), 0, 1)
        with refused(Code.INVALID_ARGUMENT, "aspect ratio"):
            stub.Encode(pb.EncodeRequest(mm_items=[TOO_NARROW], req_id="r"))
        check = health_pb2.HealthCheckRequest(service=SERVICE.full_name)
        assert health_pb2_grpc.HealthStub(server.channel).Check(check).status == 1
        assert SERVICE.full_name in ProtoReflectionDescriptorDatabase(server.channel).get_services()
        for method in ("LoadModel", "Free"):
            with refused(Code.PERMISSION_DENIED, "token"):
                server.call(method)


async def test_ports_in_encode_each_get_the_part(start, new_rank, assert_embeds):
    encoder, ranks = await start(), [new_rank(), new_rank()]
    fields = {"prefill_host": "127.0.0.1", "embedding_port": [rank.port for rank in ranks]}
    await encoder.encode([ITEMS[2], ITEMS[0]], "ré\n", num_parts=3, part_idx=1, **fields)
    for rank in ranks:
        message = await rank.receive()
        assert (message.req_id, message.num_parts, message.part_idx) == ("ré\n", 3, 1)
        assert_embeds(message, 2, 0)


@pytest.mark.parametrize("order", ["E0", "0E", "E012", "0E12", "012E", "00E1"])
async def test_ranks_register_in_any_order(start, new_rank, assert_embeds, order):
    encoder = await start("max_requests:1")
    ranks = {name: new_rank() for name in set(order) - {"E"}}
    for step in order:
        await (encoder.encode() if step == "E" else encoder.register(ranks[step].url, len(ranks)))
    for rank in ranks.values():
        assert_embeds(await rank.receive(), 0)
    # The request is forgotten, so its place is free; and no rank had a second copy.
    await encoder.encode(ITEMS[1:2], "next")
    await encoder.register(ranks["0"].url, req_id="next")
    assert (await ranks["0"].receive()).req_id == "next"


async def test_one_encoder_may_get_two_parts(start, new_rank, assert_embeds):
    encoder, rank = await start(), new_rank()
    await encoder.register(rank.url)
    await encoder.register(rank.url)
    for index in (0, 1):
        await encoder.encode([ITEMS[index]], num_parts=2, part_idx=index)
        assert_embeds(await rank.receive(), index)


async def test_ranks_must_agree_on_their_count(start, new_rank):
    encoder = await start()
    await encoder.register(new_rank().url)
    for count in (0, 1, 2):
        with refused(Code.INVALID_ARGUMENT, "receive_count"):
            await encoder.register(new_rank().url, count)


async def test_send_claims_a_result_once(start, new_rank, assert_embeds):
    encoder, rank = await start(), new_rank()
    size = await encoder.encode()
    assert (size.embedding_size, size.embedding_len, size.embedding_dim) == (ITEM_BYTES, 6, 384)
    with refused(Code.INVALID_ARGUMENT, "Mooncake", "--engine sglang"):
        await encoder.send(rank, session_id="127.0.0.1:1", buffer_address=8)
    await encoder.send(rank)
    assert_embeds(await rank.receive(), 0)
    with refused(Code.NOT_FOUND, "req_id"):
        await encoder.send(rank)


async def test_mooncake_takes_the_bytes_and_zeromq_the_header(start, new_rank):
    """This ends at the seam: tests/fleet runs Mooncake itself."""
    encoder, rank, writes = (
        await start("encoder_destinations:127.0.0.1"),
        new_rank(),
        asyncio.Queue(),
    )
    model = encoder.model
    model.engine.write_remote = writes.put
    info = replace(model.info, features=model.info.features | {Feature.MOONCAKE})
    model.validator = type(model.validator)(model.config, info)
    await encoder.encode()
    with refused(Code.PERMISSION_DENIED, "127.0.0.2"):
        await encoder.send(rank, session_id="127.0.0.2:1", buffer_address=8)
    await encoder.send(rank, session_id="127.0.0.1:1", buffer_address=8)
    write, message = writes.get_nowait(), await rank.receive()
    assert (len(write.data), write.session_id, write.buffer_address) == (
        ITEM_BYTES,
        "127.0.0.1:1",
        8,
    )
    assert (message.shape, message.embedding) == ([6, 384], None)

    async def fail(write):
        raise EngineError("the write failed")

    model.engine.write_remote = fail
    await encoder.encode(num_parts=3, part_idx=2)
    with refused(Code.INTERNAL, "the write failed"):
        await encoder.send(rank, session_id="127.0.0.1:1", buffer_address=8)
    message = await rank.receive()
    assert (message.part_idx, message.error_code, message.error_msg) == (2, 500, "the write failed")


async def test_only_allowed_destinations_are_served(start, new_rank, assert_embeds):
    encoder = await start("encoder_destinations:caller")
    own, other = new_rank(), new_rank("127.0.0.2")
    with refused(Code.PERMISSION_DENIED, "127.0.0.2", "encoder_destinations"):
        await encoder.encode(**other.fields)
    with refused(Code.PERMISSION_DENIED, "encoder_destinations"):
        await encoder.register(other.url)
    with refused(Code.PERMISSION_DENIED, "encoder_destinations"):
        await encoder.stub.Send(pb.SendRequest(prefill_host="127.0.0.2", req_id="r"))
    await encoder.encode(**own.fields)
    assert_embeds(await own.receive(), 0)
    assert not await other.socket.poll(0)


@pytest.mark.parametrize("option", ["encoder_destinations:10.0.0.0/99", "encoder_header_class:a b"])
async def test_a_bad_option_fails_the_load(start, option):
    with pytest.raises(LoadError, match=option.partition(":")[0]):
        await start(option)


async def test_the_header_names_the_configured_class(start, new_rank):
    encoder, rank = await start("encoder_header_class:old.encode_receiver.Data"), new_rank()
    await encoder.encode(**rank.fields)
    assert b"old.encode_receiver\nData\n" in (await rank.frames())[0]


@pytest.mark.parametrize(
    ("items", "word"),
    [
        ([], "empty"),
        ([ITEMS[0], "data:image/png;base64,AAAA"], "mm_items[1]"),
        ([TOO_NARROW], "aspect ratio"),
        (ITEMS[:1] * 65, "max_media_items"),
    ],
    ids=["none", "damaged", "narrow", "many"],
)
async def test_an_error_reaches_the_caller_and_every_receiver(start, new_rank, items, word):
    encoder, early, late, named = await start(), new_rank(), new_rank(), new_rank()
    await encoder.register(early.url, 2)
    for fields in ({}, named.fields):
        with refused(Code.INVALID_ARGUMENT, word):
            await encoder.encode(items, **fields)
    await encoder.register(late.url, 2)
    for rank in (early, late, named):
        message = await rank.receive()
        assert (message.req_id, message.error_code, message.embedding) == ("r", 400, None)
        assert word in message.error_msg


async def test_a_cancelled_encode_tells_its_receiver(start, new_rank):
    encoder, rank = await start(), new_rank()
    encoder.may_run.clear()
    await encoder.register(rank.url)
    call = encoder.encode()
    await until(lambda: encoder.batches)
    call.cancel()
    assert (await rank.receive()).error_code == 503


async def test_a_dead_destination_fails_its_call_and_no_other(start, new_rank, assert_embeds):
    encoder, rank = await start("encoder_send_timeout:0.5"), new_rank()
    await encoder.register(free_address(), 2)
    await encoder.register(rank.url, 2)
    with refused(Code.UNAVAILABLE, "encoder_send_timeout"):
        await encoder.encode()
    assert_embeds(await rank.receive(), 0)


async def test_what_nobody_claims_expires(start, new_rank):
    encoder, rank = await start("encoder_expiry:0.2"), new_rank()
    await encoder.encode(req_id="result")
    await encoder.register(rank.url, req_id="registration")
    message = await rank.receive()
    assert (message.req_id, message.error_code) == ("registration", 504)
    with refused(Code.NOT_FOUND, "encoder_expiry"):
        await encoder.send(rank, "result")


async def test_nothing_expires_while_it_is_being_encoded(start, new_rank, assert_embeds):
    encoder, rank = await start("encoder_expiry:0.1"), new_rank()
    encoder.may_run.clear()
    call = encoder.encode()
    await until(lambda: encoder.batches)
    await encoder.register(rank.url)
    await encoder.register(rank.url, req_id="later")
    assert (await rank.receive()).req_id == "later"
    encoder.may_run.set()
    await call
    assert_embeds(await rank.receive(), 0)


async def test_what_waits_is_bounded(start, new_rank):
    encoder = await start("max_requests:2", f"encoder_unclaimed_bytes:{ITEM_BYTES}")
    rank = new_rank()
    await encoder.encode(req_id="a")
    with refused(Code.RESOURCE_EXHAUSTED, "encoder_unclaimed_bytes"):
        await encoder.encode(req_id="b")
    with refused(Code.RESOURCE_EXHAUSTED, "max_requests"):
        await encoder.register(rank.url, req_id="c")
    for req_id in "ab":
        await encoder.register(rank.url, req_id=req_id)
    await encoder.encode(req_id="c")


async def test_the_cache_is_by_content_and_drops_the_least_used(start, new_rank, assert_embeds):
    encoder, rank = await start(f"encoder_cache_bytes:{2 * ITEM_BYTES}"), new_rank()

    async def num_encoded(*indices, spell=str):
        encoder.batches.clear()
        await encoder.encode([spell(ITEMS[index]) for index in indices], **rank.fields)
        assert_embeds(await rank.receive(), *indices)
        return sum(encoder.batches)

    assert await num_encoded(0, 1, 0) == 2
    assert await num_encoded(0, spell=lambda uri: uri.partition(",")[2]) == 0
    assert await num_encoded(2, 0) == 1
    assert await num_encoded(0) == 0
    assert await num_encoded(1) == 1


async def test_concurrent_images_share_batches_and_a_bad_one_fails_alone(
    start, new_rank, assert_embeds, monkeypatch
):
    joined, join = [], Embedder._join
    monkeypatch.setattr(Embedder, "_join", lambda *args: joined.append(1) or join(*args))
    encoder = await start("encoder_batch_size:4", "encoder_cache_bytes:0")
    encoder.may_run.clear()
    order = [0, 1, 1, 2, 3, 4, 5, None]
    ranks, calls = [new_rank() for _ in order], []
    for index, rank in zip(order, ranks, strict=True):
        calls.append(encoder.encode([TOO_NARROW if index is None else ITEMS[index]], **rank.fields))
        await until(lambda: len(joined) == len(calls) and encoder.batches)
    encoder.may_run.set()
    with refused(Code.INVALID_ARGUMENT, "aspect ratio"):
        await calls.pop()
    for index, rank, call in zip(order, ranks, calls, strict=False):
        await call
        assert_embeds(await rank.receive(), index)
    assert encoder.batches == [1, 4, 2, 1, 1]


@pytest.fixture
def site(tmp_path):
    """Serves `tmp_path`, which has one image within `allowed` and one outside it."""
    (tmp_path / "allowed" / "folder").mkdir(parents=True)
    for name in ("allowed/in.png", "out.png"):
        (tmp_path / name).write_bytes(png(PICTURES[0]))
    (tmp_path / "allowed" / "link.png").symlink_to(tmp_path / "out.png")
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path)
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


async def test_files_and_urls_are_read_only_from_listed_sources(
    start, new_rank, assert_embeds, site, tmp_path
):
    closed = await start()
    opened, rank = (
        await start(f"encoder_image_sources:{tmp_path}/allowed,{site}/allowed"),
        new_rank(),
    )
    for root in (tmp_path, f"file://{tmp_path}", site):
        with refused(Code.INVALID_ARGUMENT, "encoder_image_sources"):
            await closed.encode([f"{root}/allowed/in.png"])
        await opened.encode([f"{root}/allowed/in.png"], **rank.fields)
        assert_embeds(await rank.receive(), 0)
        for path in ("out.png", "allowed/../out.png", "allowed/%2e%2e/out.png"):
            with refused(Code.INVALID_ARGUMENT, "encoder_image_sources"):
                await opened.encode([f"{root}/{path}"])
    with refused(Code.INVALID_ARGUMENT, "encoder_image_sources"):
        await opened.encode([f"{tmp_path}/allowed/link.png"])
    with refused(Code.INVALID_ARGUMENT, "301"):
        await opened.encode([f"{site}/allowed/folder"])
