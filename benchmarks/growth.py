"""Whether time and memory grow in step with a request, and how quickly a huge one is refused."""

import json
import statistics
import threading
import time
from collections.abc import Callable
from typing import Any

import grpc
import psutil
from rich.table import Table

from enginebay.services.bench.workload import TOOLS
from enginebay.services.localai import backend_pb2 as pb
from enginebay.services.localai.client import BackendClient

from . import sides
from .compare import Bench, console
from .transport import GRANITE

CROSS_ENCODER = "cross-encoder/ms-marco-MiniLM-L6-v2"
SENTENCE = "The committee will meet again on Tuesday to review the harbour plans. "
LONG_CONTEXT = 131_072


def _chat(num_messages: int = 1, **fields: Any) -> pb.PredictOptions:
    roles = ("user", "assistant") * num_messages
    messages = [pb.Message(role=role, content=SENTENCE) for role in roles[:num_messages]]
    return pb.PredictOptions(UseTokenizerTemplate=True, Messages=messages, **{"Tokens": 1} | fields)


def _tools(count: int) -> pb.PredictOptions:
    tools = [
        TOOLS[0] | {"function": TOOLS[0]["function"] | {"name": f"f{n}"}} for n in range(count)
    ]
    return _chat(Tools=json.dumps(tools), ToolChoice="required")


def _stops(count: int) -> pb.PredictOptions:
    return _chat(StopPrompts=[f" word word {n}" for n in range(count)], Tokens=1000)


GENERATION: dict[str, tuple[int, Callable[[int], pb.PredictOptions]]] = {
    "messages": (100, _chat),
    "tools, one required": (50, _tools),
    "stop strings": (25, _stops),
    "output tokens": (2000, lambda count: _chat(Tokens=count, Tools=json.dumps(TOOLS))),
}


def growth(bench: Bench) -> None:
    """Time and memory at a usual size and at ten times that; the refusal of a 40 MB prompt."""
    table = Table("", "Count", "ms", "Added MB", "Count", "ms", "Added MB")

    def add_row(name: str, usual: int, method: str, build: Callable[[int], Any]) -> None:
        cells = []
        for count in (usual, 10 * usual):
            runs = [_measure(client, pid, method, build(count)) for _ in range(bench.rounds)]
            seconds, added = statistics.median(run[0] for run in runs), max(run[1] for run in runs)
            cells += f"{count:,}", f"{seconds * 1000:,.0f}", f"{added / 1e6:,.0f}"
        table.add_row(name, *cells)

    script = {"model": GRANITE, "text": " word", "repeat": LONG_CONTEXT}
    with sides.backend("scripted", max_model_len=LONG_CONTEXT, **script) as (client, pid):
        client.call("Predict", _tools(1))
        for name, (usual, build) in GENERATION.items():
            add_row(name, usual, "Predict", build)
        huge = pb.PredictOptions(Prompt="word " * 8_000_000)
        seconds, added = _measure(client, pid, "Predict", huge, is_refused=True)
    with sides.backend("transformers", model=CROSS_ENCODER, max_model_len=512) as (client, pid):
        add_row("documents", 50, "Rerank", _documents)
    console.print(table)
    console.print(f"a 40 MB prompt is refused in {seconds:.2f} s, with {added / 1e6:.0f} MB added")


def _documents(count: int) -> pb.RerankRequest:
    return pb.RerankRequest(query="When?", documents=[f"{n}. {SENTENCE}" for n in range(count)])


def _measure(
    client: BackendClient, pid: int, method: str, request: Any, *, is_refused: bool = False
) -> tuple[float, int]:
    """The call's seconds, and the most that the server's resident bytes rose during it."""
    family = [psutil.Process(pid), *psutil.Process(pid).children(recursive=True)]
    is_done = threading.Event()

    def resident() -> int:
        return sum(process.memory_info().rss for process in family)

    def watch() -> None:
        while not is_done.wait(0.005):
            sizes.append(resident())

    sizes = [resident()]
    threading.Thread(target=watch).start()
    started_at = time.perf_counter()
    try:
        client.call(method, request)
        if is_refused:
            raise SystemExit("the request should have been refused")
    except grpc.RpcError as error:
        if not (is_refused and error.code() == grpc.StatusCode.INVALID_ARGUMENT):
            raise
    finally:
        is_done.set()
    return time.perf_counter() - started_at, max(sizes) - sizes[0]
