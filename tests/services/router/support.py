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
from smg_grpc_proto.generated import common_pb2
from smg_grpc_proto.generated import trtllm_service_pb2 as pb

from enginebay.backends import start_engine
from enginebay.common.pipeline.codec import Codec
from enginebay.common.pipeline.model import Model
from enginebay.services.grpc.rpc import Stub
from enginebay.services.hosting.host import ModelHost
from enginebay.services.hosting.loading import read_config
from enginebay.services.localai.client import CHANNEL_OPTIONS, free_address, spawned
from enginebay.services.router.service import SERVICE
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
    def __init__(self, address, log_path):
        self.address = self.http_address = address
        self._log_path = log_path
        self.client = openai.OpenAI(
            base_url=f"http://{address}/v1",
            api_key="unused",
            max_retries=0,  # Any retry must be the gateway's.
            http_client=openai.DefaultHttpxClient(trust_env=False),
        )

    @property
    def log(self):
        return self._log_path.read_text()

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
        *(["--worker-urls", *(f"grpc://{each}" for each in addresses)] if addresses else []),
        *args,
    ]
    # A closed port, so that smg never asks the hub for a tokenizer.
    env = os.environ | {"HF_ENDPOINT": f"http://{free_address()}", "NO_PROXY": "127.0.0.1"}
    with (
        tempfile.NamedTemporaryFile(prefix="smg-", suffix=".log") as log,
        spawned(command, env=env, stdout=log, stderr=log) as process,
    ):
        try:
            yield Gateway(address, Path(log.name))
        except Exception as error:
            error.add_note(f"smg's log ends:\n{Path(log.name).read_text()[-4000:]}")
            raise
        finally:
            process.kill()  # It would drain for seconds.


class CacheWatcher:
    """A subscriber that rebuilds a worker's cached prefixes from its events."""

    def __init__(self, server, start=0):
        request = common_pb2.SubscribeKvEventsRequest(start_sequence_number=start)
        self._stream = Stub(server.channel, SERVICE).SubscribeKvEvents(request, timeout=300)
        self.number, self.prefixes = start, {}

    def holds(self, token_ids):
        return tuple(token_ids) in self.prefixes.values()

    def read_until(self, condition):
        while not condition():
            batch = next(self._stream)
            assert batch.sequence_number == self.number + 1
            self.number = batch.sequence_number
            for event in batch.events:
                self._apply(event)

    def close(self):
        self._stream.cancel()

    def _apply(self, event):
        if event.HasField("cleared"):
            self.prefixes = {}
        for each in event.removed.block_hashes:
            del self.prefixes[each]
        has_parent = event.stored.HasField("parent_block_hash")
        prefix = self.prefixes[event.stored.parent_block_hash] if has_parent else ()
        for block in event.stored.blocks:
            assert block.block_size == len(block.token_ids) == 16
            prefix = self.prefixes[block.block_hash] = (*prefix, *block.token_ids)


def warm(server, token_ids):
    """Put a prompt in a worker's cache, and return how many of its tokens were there before."""
    request = generate_request(token_ids, max_tokens=1)
    (response,) = Stub(server.channel, SERVICE).Generate(request, timeout=300)
    return response.complete.cached_tokens


def check_events_follow_the_cache(server, draw_prompt):
    """Storing, a late subscriber, removal and a restart. Prompts must have over 256 tokens."""
    with contextlib.closing(CacheWatcher(server)) as watcher:
        warm(server, first := draw_prompt())
        watcher.read_until(lambda: watcher.holds(first[:256]))
        with contextlib.closing(CacheWatcher(server, start=41)) as late:
            late.read_until(lambda: late.holds(first[:256]))

        for _ in range(100):
            warm(server, last := draw_prompt())
            watcher.read_until(lambda: watcher.holds(last[:256]))
            if not watcher.holds(first[:16]):
                break
        assert not watcher.holds(first[:16])
        assert warm(server, last) >= 256
        assert warm(server, first) < 16

        server.engine_process().kill()
        watcher.read_until(lambda: not watcher.prefixes)
        assert warm(server, last) == 0
        watcher.read_until(lambda: watcher.holds(last[:256]))
