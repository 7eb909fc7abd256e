"""What the front process costs, on the scripted engine, where nothing else takes time."""

import contextlib
import statistics
import timeit

import numpy as np

from enginebay.common.engine.tensor import Tensor
from enginebay.services.bench.workload import Kind, Workload
from enginebay.services.grpc.floats import merge_floats
from enginebay.services.localai import backend_pb2 as pb
from enginebay.services.localai.client import free_address

from . import sides
from .compare import Bench, Load, console

GRANITE = "ibm-granite/granite-4.0-350m"
SCRIPT = {"model": GRANITE, "text": " word", "repeat": sides.CONTEXT}
PACE = 0.02


def paced(bench: Bench) -> None:
    """CPU for each token, with 64 streams at 50 tokens a second and the tool parser on."""
    bench.add("bare grpc.aio", sides.bare_grpc(PACE))
    bench.add("Enginebay", sides.enginebay("scripted", interval=PACE, **SCRIPT))
    bench.compare("64 paced streams", _chats(64, output_tokens=400))


def flat_out(bench: Bench) -> None:
    """Tokens a second, with 256 streams that never wait for the engine."""
    bench.add("bare grpc.aio", sides.bare_grpc(0))
    bench.add("Enginebay", sides.enginebay("scripted", **SCRIPT))
    bench.compare("256 streams, flat out", _chats(256, output_tokens=512))


def protocols(bench: Bench) -> None:
    """gRPC beside HTTP in one process, on 300 requests."""
    http = free_address()
    bench.add("gRPC", sides.enginebay("scripted", "--http", http, interval=PACE, **SCRIPT))
    with bench.awake("gRPC") as side:
        bench.add("HTTP", contextlib.nullcontext(sides.remote(f"http://{http}", side.pid)))
    bench.compare("300 requests, 32 at once", Load(Workload(num_requests=300).jobs, 32))


def tensors(bench: Bench) -> None:
    """Converting 512 x 4,096 floats, as input embeddings and as a `repeated float` reply."""
    array = np.random.default_rng(0).random((512, 4096), np.float32)
    tensor = Tensor.from_numpy(array)
    conversions = {
        "to bytes and back": lambda: Tensor.from_numpy(array).to_numpy(),
        "into a reply": lambda: merge_floats(pb.EmbeddingResult(), "embeddings", tensor),
        "into a reply, from a list": lambda: pb.EmbeddingResult(embeddings=array.ravel().tolist()),
    }
    for name, convert in conversions.items():
        seconds = statistics.median(timeit.repeat(convert, number=1, repeat=3 * bench.rounds))
        console.print(f"{name}: {seconds * 1000:.1f} ms")


def _chats(count: int, output_tokens: int) -> Load:
    workload = Workload(
        kind=Kind.TOOLS, num_requests=count, prompt_tokens=16, output_tokens=output_tokens
    )
    return Load(workload.jobs, count)
