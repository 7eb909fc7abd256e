"""MiniLM through gRPC, against ONNX Runtime in its caller's process."""

import contextlib
import json
import os
import random
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor

import numpy as np
from huggingface_hub import hf_hub_download
from rich.table import Table

from enginebay.common.config.hub import locate
from enginebay.services.bench.workload import WORDS
from enginebay.services.localai import backend_pb2 as pb
from enginebay.services.localai.client import spawn_backend

from . import peers, sides
from .compare import Bench, console, spread
from .start import resident_bytes, seconds_until_output

MODEL, EXPORTED = "sentence-transformers/all-MiniLM-L6-v2", "Xenova/all-MiniLM-L6-v2"
NUM_TEXTS, NUM_WORDS = 160, 120
BARE_SCRIPT = """
import sys
from transformers import AutoModel, AutoTokenizer
inputs = AutoTokenizer.from_pretrained(sys.argv[1])("Hello", return_tensors="pt")
AutoModel.from_pretrained(sys.argv[1])(**inputs)[0].mean(1)
print(flush=True)
"""

Embed = Callable[[list[str], int], tuple[float, list[float]]]
"""From texts and a number of callers to the seconds taken, and the last text's vector."""


def embeddings(bench: Bench) -> None:
    """MiniLM's texts a second, start and memory, against ONNX Runtime in process."""
    folder, exported = str(locate(MODEL)), hf_hub_download(EXPORTED, "onnx/model.onnx")
    starts = {"ONNX Runtime": lambda: _onnx(folder, exported), "Enginebay": lambda: _ours(folder)}
    with _ours(folder):
        pass  # The first load fills the caches.
    results: dict[str, list[list[float]]] = {name: [] for name in starts}
    bare: list[float] = []
    for number in range(bench.rounds):
        words = random.Random(number)
        texts = [" ".join(words.choices(WORDS, k=NUM_WORDS)) for _ in range(NUM_TEXTS)]
        vectors = []
        for name in reversed(starts) if number % 2 else starts:
            figures, vector = _measure(starts[name](), texts, list(bench.choices.streams))
            results[name].append(figures)
            vectors.append(vector)
        if not np.allclose(*vectors, atol=1e-4):
            raise SystemExit("the two sides gave different vectors")
        bare.append(seconds_until_output([sys.executable, "-c", BARE_SCRIPT, folder]))
    rates = (f"Texts/s, {callers} at once" for callers in bench.choices.streams)
    table = Table("", *rates, "To the first vector, s", "Resident, MB", title=MODEL)
    for name, rounds in results.items():
        *speeds, seconds, megabytes = zip(*rounds, strict=True)
        table.add_row(name, *map(spread, speeds), spread(seconds, 2), spread(megabytes, 0))
    console.print(table)
    console.print(f"A bare transformers script has its first vector after {spread(bare, 2)} s")


def _measure(
    side: contextlib.AbstractContextManager[Embed], texts: list[str], loads: list[int]
) -> tuple[list[float], list[float]]:
    started = time.perf_counter()
    with side as embed:
        embed(["Hello"], 1)
        first = time.perf_counter() - started
        _, vector = embed(texts[: max(loads)], max(loads))
        rates = [len(texts) / embed(texts, callers)[0] for callers in loads]
        return [*rates, first, resident_bytes() / 1e6], vector


@contextlib.contextmanager
def _ours(folder: str) -> Iterator[Embed]:
    command, env = [str(sides.ROOT / "run.sh")], os.environ | sides.QUIET
    with spawn_backend(command, env=env, stderr=subprocess.DEVNULL) as client:
        client.load(pb.ModelOptions(Model=folder))

        def call(text: str) -> pb.EmbeddingResult:
            return client.call("Embedding", pb.PredictOptions(Embeddings=text))

        def embed(texts: list[str], num_callers: int) -> tuple[float, list[float]]:
            started = time.perf_counter()
            with ThreadPoolExecutor(num_callers) as callers:
                replies = list(callers.map(call, texts))
            return time.perf_counter() - started, list(replies[-1].embeddings)

        yield embed


@contextlib.contextmanager
def _onnx(folder: str, exported: str) -> Iterator[Embed]:
    """It has no callers, and is given that many texts as one batch."""
    command = [peers.PYTHON, peers.HERE / "onnx_embed.py", exported, f"{folder}/tokenizer.json"]
    command.append(str(sides.THREADS))
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:

        def embed(texts: list[str], size: int) -> tuple[float, list[float]]:
            assert process.stdin and process.stdout
            process.stdin.write(json.dumps([texts, size]).encode() + b"\n")
            process.stdin.flush()
            return json.loads(process.stdout.readline())

        yield embed
