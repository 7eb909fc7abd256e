"""SGLang's encoder on two ranks, with Mooncake over TCP. The tests share it, and run in order."""

import subprocess
from pathlib import Path

import pytest
import torch
from smg_grpc_proto.generated import sglang_encoder_pb2 as pb

from enginebay.services.encoder.service import SERVICE
from enginebay.services.grpc.rpc import Stub
from enginebay.services.localai.client import free_address
from tests.fleet.support import engine_args
from tests.harness import ROOT, Code, refused, run_server, wait_until_gone
from tests.services.encoder.conftest import new_rank  # noqa: F401
from tests.services.encoder.support import build_checkpoint, data_uri, picture, reference_rows

PICTURES = [picture(0), picture(1, 200, 150)]
BUFFER = [ROOT / ".venvs/sglang/bin/python", "-P", Path(__file__).with_name("mooncake_buffer.py")]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return build_checkpoint(tmp_path_factory.mktemp("qwen"), "qwen2_5_vl")


@pytest.fixture(scope="module")
def encoder(folder):
    args = engine_args("sglang", tensor_parallel_size=2, encoder_transfer_backend="mooncake")
    env = {"MOONCAKE_PROTOCOL": "tcp"}
    with run_server("--model", folder, "--encoder", *args, engine="sglang", env=env) as server:
        yield server


@pytest.fixture
def rank(new_rank):  # noqa: F811
    return new_rank()


def encode(encoder, pictures=PICTURES, **fields):
    request = pb.EncodeRequest(mm_items=map(data_uri, pictures), req_id="r", **fields)
    return Stub(encoder.channel, SERVICE).Encode(request, timeout=300)


def send(encoder, rank, session, address):
    request = pb.SendRequest(req_id="r", prefill_host="127.0.0.1", embedding_port=rank.port)
    request.session_id, request.buffer_address = session, address
    Stub(encoder.channel, SERVICE).Send(request, timeout=300)


def assert_as_transformers(rows, folder, pictures=PICTURES):
    torch.testing.assert_close(rows, reference_rows(folder, pictures)[0], atol=1e-3, rtol=1e-3)


async def test_mooncake_fills_the_receivers_buffer(encoder, folder, rank):
    size = encode(encoder).embedding_size
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([*BUFFER, str(size)], **pipes) as receiver:
        session, address = receiver.stdout.readline().decode().split()
        send(encoder, rank, session, int(address))
        header = await rank.receive()
        data, _ = receiver.communicate()
    assert header.embedding is None
    rows = torch.frombuffer(bytearray(data), dtype=header.dtype).reshape(header.shape)
    assert_as_transformers(rows, folder)


async def test_a_failed_write_reaches_the_receiver(encoder, rank):
    encode(encoder)
    with refused(Code.INTERNAL, "Mooncake's transfer failed"):
        send(encoder, rank, free_address(), 4096)
    header = await rank.receive()
    assert (header.req_id, header.error_code) == ("r", 500)
    assert "Mooncake's transfer failed" in header.error_msg


async def test_a_killed_rank_is_replaced(encoder, folder, rank):
    (second,) = (each for each in encoder.descendants() if "spawn_main" in " ".join(each.cmdline()))
    second.kill()
    uncached = [picture(2)]
    encode(encoder, uncached, **rank.fields)
    assert_as_transformers((await rank.receive()).embedding, folder, uncached)
    assert "a rank of SGLang's encoder has exited" in encoder.log


def test_a_stop_leaves_nothing(encoder):
    processes = encoder.descendants()
    encoder.process.terminate()
    wait_until_gone(processes)
    assert list(Path("/dev/shm").iterdir()) == []
