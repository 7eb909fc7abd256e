"""What a model swap costs: the time from spawn to first token, and the memory after a chat."""

import contextlib
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from itertools import product
from pathlib import Path

import psutil
from rich.table import Table

from enginebay.services.bench.workload import Job
from enginebay.services.localai import backend_pb2 as pb
from enginebay.services.localai.client import BackendClient, spawn_backend

from . import models, peers, sides
from .compare import Bench, console, first_token_ms, spread
from .cpu import GGUF_TYPES, QUANTIZATIONS

MODEL = "ibm-granite/granite-4.0-350m"
QUESTION = {"role": "user", "content": "What is the capital of France?"}
CHAT = {"UseTokenizerTemplate": True, "Messages": [QUESTION]}
BARE_SCRIPT = f"""
from transformers import AutoModelForCausalLM, AutoTokenizer
tokenizer = AutoTokenizer.from_pretrained({MODEL!r})
model = AutoModelForCausalLM.from_pretrained({MODEL!r})
chat = [{QUESTION}]
inputs = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
model.generate(**inputs, max_new_tokens=1)
print(flush=True)
"""


def start(bench: Bench) -> None:
    """Spawn to first token on a second load, against a bare transformers script; and memory."""
    _enginebay()  # The first load fills the caches.
    script = [sys.executable, "-c", BARE_SCRIPT]
    rounds = [(*_enginebay(), seconds_until_output(script)) for _ in range(bench.rounds)]
    seconds, resident, weights, bare = map(statistics.median, zip(*rounds, strict=True))
    console.print(f"Enginebay {seconds:.2f} s, a bare script {bare:.2f} s: {seconds / bare:.2f}x")
    console.print(f"resident {resident / 1e6:,.0f} MB, with weights of {weights / 1e6:,.0f} MB")


def gguf_start(bench: Bench) -> None:
    """Spawn to first token on a GGUF file, against llama.cpp's load in process; and memory."""
    for model, bits in product(bench.choices.models, bench.choices.bits):
        file = peers.gguf_file(model, GGUF_TYPES[bits])
        starts = {
            "llama.cpp": partial(_llama_cpp, model, GGUF_TYPES[bits]),
            "Enginebay": partial(_enginebay, model=str(file)),
        }
        _compare(f"{file.name}, of {file.stat().st_size / 1e6:,.0f} MB", starts, bench.rounds)


def checkout_start(bench: Bench) -> None:
    """Spawn to first token, and memory, against the installed checkout that --other names."""
    if bench.choices.other is None:
        console.print("--other names no checkout, so this is left out")
        return
    roots = {"the other checkout": bench.choices.other, "this checkout": sides.ROOT}
    for model, bits in product(bench.choices.models, bench.choices.bits):
        options = [f"quantization:{QUANTIZATIONS[bits]}"] if QUANTIZATIONS[bits] else []
        folder = str(models.checkpoint(model))
        starts = {name: partial(_enginebay, root, options, folder) for name, root in roots.items()}
        _compare(f"{model}, {bits} bits", starts, bench.rounds)


def _compare(title: str, starts: Mapping[str, Callable[[], Sequence[float]]], rounds: int) -> None:
    """Each start gives its seconds and its resident bytes."""
    results: dict[str, list[Sequence[float]]] = {name: [] for name in starts}
    for number in range(rounds + 1):
        for name in reversed(results) if number % 2 else results:
            results[name].append(starts[name]())
    table = Table("", "First load, s", "Later loads, s", "After a short chat, MB", title=title)
    for name, (first, *later) in results.items():
        seconds, resident = [each[0] for each in later], [each[1] / 1e6 for each in later]
        table.add_row(name, f"{first[0]:.2f}", spread(seconds, 2), spread(resident, 0))
    console.print(table)


@contextlib.contextmanager
def first_token(
    root: Path, options: Sequence[str] = (), model: str = MODEL
) -> Iterator[tuple[BackendClient, float]]:
    """Spawns the run.sh in `root`. Yields its client, and the seconds until the first token."""
    started, env = time.perf_counter(), os.environ | sides.QUIET
    with spawn_backend([str(root / "run.sh")], env=env, stderr=subprocess.DEVNULL) as client:
        client.load(pb.ModelOptions(Model=model, Options=options))
        client.call("Predict", pb.PredictOptions(Tokens=1, **CHAT))
        yield client, time.perf_counter() - started


def _enginebay(
    root: Path = sides.ROOT, options: Sequence[str] = (), model: str = MODEL
) -> tuple[float, int, int]:
    with first_token(root, options, model) as (client, seconds):
        client.call("Predict", pb.PredictOptions(Tokens=64, IgnoreEOS=True, **CHAT))
        return seconds, resident_bytes(), client.call("Status").memory.breakdown["weights"]


def _llama_cpp(model: str, kind: str) -> tuple[float, int]:
    with peers.llama_cpp(model, kind) as side:
        summary = side.run([Job(QUESTION["content"], 64)], 1)
        return (side.load_seconds or 0) + first_token_ms(summary) / 1000, resident_bytes()


def resident_bytes() -> int:
    return sum(each.memory_info().rss for each in psutil.Process().children(recursive=True))


def seconds_until_output(command: Sequence[str]) -> float:
    started = time.perf_counter()
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as process:
        if not (process.stdout and process.stdout.readline()):
            raise SystemExit("the bare transformers script failed")
        return time.perf_counter() - started
