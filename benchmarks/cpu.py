"""The embedded engine with its default settings, against the fastest CPU runtimes."""

import contextlib
import ctypes
import mmap
import statistics
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np

from enginebay.services.bench.workload import Workload

from . import models, peers, sides
from .compare import Bench, Load, Side, console, median, tokens_per_second

# Without the instructions, BF16 is only a slower F16.
HALF = "BF16" if "_bf16" in Path("/proc/cpuinfo").read_text() else "F16"
GGUF_TYPES = {16: HALF, 8: "Q8_0", 4: "Q4_K_M"}
QUANTIZATIONS = {16: None, 8: "int8", 4: "int4"}
OPENVINO_TYPES = {16: "fp16", 8: "int8"}
NO_REPEATS = 1000.0
"""A repetition penalty. A small model loops on random words, which speculation would exploit."""


def load(num_streams: int, **sizes: int) -> Load:
    workload = Workload(num_requests=num_streams, **sizes)
    return Load(
        lambda variant: [replace(j, repetition_penalty=NO_REPEATS) for j in workload.jobs(variant)],
        num_streams,
    )


def speed(bench: Bench) -> None:
    """Against llama.cpp, on its own GGUF file and on safetensors; and OpenVINO, if it is built."""
    for model, bits, own in _against_llama_cpp(bench):
        if peers.OPENVINO_EXPORTER.exists() and bits in OPENVINO_TYPES:
            own.add(f"OpenVINO {OPENVINO_TYPES[bits]}", peers.openvino(model, OPENVINO_TYPES[bits]))
        _compare_streams(own, f"{model}, {bits} bits")


def long_prompt(bench: Bench) -> None:
    """The first token and the later ones after a prompt of 8,000 tokens, against llama.cpp."""
    for model, bits, own in _against_llama_cpp(bench):
        long = load(1, prompt_tokens=8000, output_tokens=24)
        own.compare(f"{model}, {bits} bits, a long prompt", long)


def checkout(bench: Bench) -> None:
    """This checkout against the installed one that --other names, on safetensors."""
    if bench.choices.other is None:
        console.print("--other names no checkout, so this is left out")
        return
    for model, bits in product(bench.choices.models, bench.choices.bits):
        with Bench(bench.rounds, bench.choices) as own:
            own.add("the other checkout", _on_safetensors(model, bits, bench.choices.other))
            own.add("this checkout", _on_safetensors(model, bits))
            _compare_streams(own, f"{model}, {bits} bits")


def _against_llama_cpp(bench: Bench) -> Iterator[tuple[str, int, Bench]]:
    for model, bits in product(bench.choices.models, bench.choices.bits):
        with Bench(bench.rounds, bench.choices) as own:
            kind = GGUF_TYPES[bits]
            own.add(f"llama.cpp, {kind}", peers.llama_cpp(model, kind))
            if "gguf" in bench.choices.formats:
                own.add("Enginebay, the same file", _by_default(peers.gguf_file(model, kind)))
            if "safetensors" in bench.choices.formats:
                own.add("Enginebay, safetensors", _on_safetensors(model, bits))
            yield model, bits, own


def _compare_streams(bench: Bench, title: str) -> None:
    for count in bench.choices.streams:
        bench.compare(f"{title}, {count} at once", load(count))


def _on_safetensors(
    model: str, bits: int, root: Path = sides.ROOT
) -> contextlib.AbstractContextManager[Side]:
    return _by_default(models.checkpoint(model), quantization=QUANTIZATIONS[bits], root=root)


def _by_default(path: Path, **arguments: Any) -> contextlib.AbstractContextManager[Side]:
    return sides.enginebay("transformers", model=str(path), max_model_len=None, **arguments)


def bandwidth(bench: Bench) -> None:
    """One stream's decoding on SmolLM2-1.7B, against only reading its weights."""
    folder = models.checkpoint("smollm2-1.7b")
    side = bench.enter_context(sides.enginebay("transformers", model=str(folder)))
    jobs = load(1, prompt_tokens=16, output_tokens=16).jobs
    steps, reads = [], []
    with _reader(folder / "model.safetensors") as read:
        for number in range(bench.rounds):
            reads.append(statistics.median(read() for _ in range(9)))
            latency = side.run(jobs(str(number)), 1).inter_token
            steps.append(latency.median if latency else 0)
    step, read_once = statistics.median(steps), statistics.median(reads)
    console.print(f"a token {step:.0f} ms, a read {read_once:.0f} ms: {read_once / step:.0%}")


def neighbours(bench: Bench) -> None:
    """Two busy models on the same cores, against one alone."""
    pair = [bench.enter_context(sides.enginebay("transformers")) for _ in range(2)]
    jobs = load(1, output_tokens=128).jobs
    alone, together = [], []
    with ThreadPoolExecutor(2) as pool:
        for number in range(bench.rounds):
            alone.append(pair[number % 2].run(jobs(f"alone {number}"), 1))
            runs = [pool.submit(side.run, jobs(f"together {number}"), 1) for side in pair]
            both = [run.result() for run in runs]
            together.append(sum(s.num_tokens for s in both) / max(s.seconds for s in both))
    one, two = median(alone, tokens_per_second), statistics.median(together)
    console.print(f"one alone {one:.1f} tokens a second, two together {two:.1f}: {two / one:.0%}")


@contextlib.contextmanager
def _reader(path: Path) -> Iterator[Callable[[], float]]:
    """A function that reads the mapped file on all cores, and returns the milliseconds it took."""
    with tempfile.TemporaryDirectory() as folder, path.open("rb") as file:
        source, library = Path(__file__).with_name("read_weights.c"), Path(folder, "read.so")
        flags = ["-O3", "-march=native", "-shared", "-fPIC"]
        subprocess.run(["cc", *flags, source, "-o", library], check=True)
        read_all = ctypes.CDLL(str(library)).read_all
        read_all.argtypes = [ctypes.c_void_p, ctypes.c_size_t]
        data = np.frombuffer(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ), np.uint8)
    count = len(data) // 64 // sides.THREADS
    starts = [data.ctypes.data + 64 * count * index for index in range(sides.THREADS)]
    with ThreadPoolExecutor(sides.THREADS) as pool:

        def read() -> float:
            started = time.perf_counter()
            list(pool.map(read_all, starts, [count] * sides.THREADS))
            return (time.perf_counter() - started) * 1000

        yield read
