"""The real smg gateway, and clients for a worker."""

import contextlib
import json
import os
import sys
import tempfile
from pathlib import Path
from unittest.mock import Mock

import grpc
import openai
from smg_grpc_proto.generated import trtllm_service_pb2 as pb

from enginebay.backends import start_engine
from enginebay.common.pipeline.codec import Codec
from enginebay.common.pipeline.model import Model
from enginebay.services.grpc.rpc import Stub
from enginebay.services.hosting.host import ModelHost
from enginebay.services.hosting.loading import read_config
from enginebay.services.localai.client import CHANNEL_OPTIONS, free_address, spawned
from tests.harness import read_url, wait_until


def generate_request(token_ids, *, text="", output=None, sampling=None, **fields):
    return pb.GenerateRequest(
        tokenized={"input_token_ids": token_ids, "original_text": text},
        sampling_config=sampling,
        output_config=output,
        **fields,
    )


@contextlib.asynccontextmanager
async def serve_here(spec, add, service):
    """(stub, model) for one service over real gRPC, with the embedded engine in this process."""
    config = read_config(spec, "transformers", weights=True)
    model = Model(config, Codec.load(config), await start_engine(config))
    server = grpc.aio.server()
    add(server, Mock(ModelHost, model=model, budget=model.budget))
    port = server.add_insecure_port("127.0.0.1:0")
    await server.start()
    try:
        async with grpc.aio.insecure_channel(f"127.0.0.1:{port}", CHANNEL_OPTIONS) as channel:
            yield Stub(channel, service), model
    finally:
        await server.stop(0)
        await model.close()


class Gateway:
    def __init__(self, address):
        self.address = address
        self.client = openai.OpenAI(
            base_url=f"http://{address}/v1",
            api_key="unused",
            max_retries=0,  # Any retry must be the gateway's.
            http_client=openai.DefaultHttpxClient(trust_env=False),
        )

    def get(self, path):
        return read_url(f"http://{self.address}{path}", timeout=5)

    def wait_for_workers(self, count):
        def num_healthy():
            workers = json.loads(self.get("/workers") or "{}").get("workers", [])
            return sum(worker["is_healthy"] for worker in workers)

        wait_until(lambda: num_healthy() == count and self.get("/readiness"), 120)


@contextlib.contextmanager
def run_gateway(addresses, *args):
    address = free_address()
    command = [
        *(str(Path(sys.executable).with_name("smg")), "launch"),
        *("--host", "127.0.0.1", "--port", address.rpartition(":")[2]),
        *("--prometheus-host", "127.0.0.1", "--prometheus-port", free_address().rpartition(":")[2]),
        *("--mesh-host", "127.0.0.1", "--policy", "round_robin"),
        *("--worker-urls", *(f"grpc://{each}" for each in addresses), *args),
    ]
    # A closed port, so that smg never asks the hub for a tokenizer.
    env = os.environ | {"HF_ENDPOINT": f"http://{free_address()}", "NO_PROXY": "127.0.0.1"}
    with (
        tempfile.NamedTemporaryFile(prefix="smg-", suffix=".log") as log,
        spawned(command, env=env, stdout=log, stderr=log) as process,
    ):
        try:
            yield Gateway(address)
        except Exception as error:
            error.add_note(f"smg's log ends:\n{Path(log.name).read_text()[-4000:]}")
            raise
        finally:
            process.kill()  # It would drain for seconds.
