import pytest
import zmq
import zmq.asyncio

from tests.services.encoder.support import build_checkpoint, read_message


class Rank:
    """A prefill rank's PULL socket."""

    def __init__(self, context, host="127.0.0.1"):
        self.socket = context.socket(zmq.PULL)
        self.port = self.socket.bind_to_random_port(f"tcp://{host}")
        self.url = f"{host}:{self.port}"
        self.fields = {"prefill_host": host, "embedding_port": [self.port]}

    async def frames(self):
        assert await self.socket.poll(30_000), "nothing was pushed"
        return await self.socket.recv_multipart()

    async def receive(self):
        return read_message(await self.frames())


@pytest.fixture
async def new_rank():
    context = zmq.asyncio.Context()
    yield lambda *args: Rank(context, *args)
    context.destroy(0)


@pytest.fixture(scope="session")
def qwen3(tmp_path_factory):
    return build_checkpoint(tmp_path_factory.mktemp("qwen3"), "qwen3_vl")
