"""What happens to a message before its method sees it."""

import threading

import pytest

from enginebay.services.localai import backend_pb2 as pb
from tests.harness import Code, refused, run_server

PREDICT = "/backend.Backend/Predict"


@pytest.fixture(scope="module")
def server():
    with run_server() as server:
        yield server


@pytest.mark.parametrize("padding", [0, 200_000])
def test_text_that_is_not_utf_8_is_the_callers_mistake(server, padding):
    data = pb.PredictOptions(Prompt="a" * padding + "é").SerializeToString().replace(b"\xa9", b"(")
    with refused(Code.INVALID_ARGUMENT, "UTF-8"):
        server.channel.unary_unary(PREDICT)(data)
    with refused(Code.INVALID_ARGUMENT, "PredictOptions"):
        list(server.channel.unary_stream(f"{PREDICT}Stream")(data + b"\xff"))


def test_a_call_without_a_message_is_refused(server):
    with refused(Code.INVALID_ARGUMENT, "no request message"):
        server.channel.stream_unary(PREDICT)(iter(()))


def test_calls_that_send_nothing_do_not_hold_up_the_next(server):
    done = threading.Event()

    def silence():
        done.wait()
        yield b""

    stalled = [server.channel.stream_unary(PREDICT).future(silence()) for _ in range(3)]
    try:
        with refused(Code.FAILED_PRECONDITION, "not loaded"):
            server.call("Predict", timeout=60)
    finally:
        done.set()
    assert [call.code() for call in stalled] == [Code.FAILED_PRECONDITION] * 3
