"""What a model swap costs: the time from spawn to first token, and the memory after a chat."""

import contextlib
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

import psutil

from enginebay.services.localai import backend_pb2 as pb
from enginebay.services.localai.client import BackendClient, spawn_backend

from . import sides
from .compare import Bench, console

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
    rounds = [(*_enginebay(), _bare_script()) for _ in range(bench.rounds)]
    seconds, resident, weights, bare = map(statistics.median, zip(*rounds, strict=True))
    console.print(f"Enginebay {seconds:.2f} s, a bare script {bare:.2f} s: {seconds / bare:.2f}x")
    console.print(f"resident {resident / 1e6:,.0f} MB, with weights of {weights / 1e6:,.0f} MB")


@contextlib.contextmanager
def first_token(root: Path, options: Sequence[str] = ()) -> Iterator[tuple[BackendClient, float]]:
    """Spawns the run.sh in `root`. Yields its client, and the seconds until the first token."""
    started, env = time.perf_counter(), os.environ | sides.QUIET
    with spawn_backend([str(root / "run.sh")], env=env, stderr=subprocess.DEVNULL) as client:
        client.load(pb.ModelOptions(Model=MODEL, Options=options))
        client.call("Predict", pb.PredictOptions(Tokens=1, **CHAT))
        yield client, time.perf_counter() - started


def _enginebay() -> tuple[float, int, int]:
    with first_token(sides.ROOT) as (client, seconds):
        client.call("Predict", pb.PredictOptions(Tokens=64, IgnoreEOS=True, **CHAT))
        resident = sum(each.memory_info().rss for each in psutil.Process().children(recursive=True))
        return seconds, resident, client.call("Status").memory.breakdown["weights"]


def _bare_script() -> float:
    started, command = time.perf_counter(), [sys.executable, "-c", BARE_SCRIPT]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as process:
        if not (process.stdout and process.stdout.readline()):
            raise SystemExit("the bare transformers script failed")
        return time.perf_counter() - started
