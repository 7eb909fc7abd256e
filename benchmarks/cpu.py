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
from pathlib import Path

import numpy as np

from enginebay.common.config.hub import locate
from enginebay.services.bench.workload import Workload

from . import peers, sides
from .compare import Bench, Load, console, median, tokens_per_second

LARGE = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
SIDES = {
    "16 bits": (None, ("F16", "BF16"), "fp16"),
    "8 bits": ("int8", ("Q8_0",), "int8"),
    "4 bits": ("int4", ("Q4_0",), None),
}
"""Our quantization, llama.cpp's types and OpenVINO's."""
NO_REPEATS = 1000.0
"""A repetition penalty. A small model loops on random words, which speculation would exploit."""


def load(num_streams: int, **sizes: int) -> Load:
    workload = Workload(num_requests=num_streams, **sizes)
    return Load(
        lambda variant: [replace(j, repetition_penalty=NO_REPEATS) for j in workload.jobs(variant)],
        num_streams,
    )


def small(bench: Bench) -> None:
    """SmolLM2-135M at 16, 8 and 4 bits, against llama.cpp and OpenVINO GenAI."""
    _against_peers(bench, sides.SMOLLM)


def large(bench: Bench) -> None:
    """The same on SmolLM2-1.7B."""
    _against_peers(bench, LARGE)


def _against_peers(bench: Bench, model: str) -> None:
    for title, (quantization, llama_kinds, openvino_kind) in SIDES.items():
        with Bench(bench.rounds) as own:
            arguments = {"quantization": quantization, "max_model_len": None}
            own.add("Enginebay", sides.enginebay("transformers", model=model, **arguments))
            for kind in llama_kinds:
                # Without the instructions, BF16 is only a slower F16.
                if kind != "BF16" or "_bf16" in Path("/proc/cpuinfo").read_text():
                    own.add(f"llama.cpp {kind}", peers.llama_cpp(model, kind))
            with_llama = list(own.sides)
            if openvino_kind:
                own.add(f"OpenVINO {openvino_kind}", peers.openvino(model, openvino_kind))
            own.compare(f"{title}, 1 stream", load(1))
            own.compare(f"{title}, 16 streams", load(16))
            long_prompt = load(1, prompt_tokens=2000, output_tokens=24)
            own.compare(f"{title}, a prompt of 2,000 tokens", long_prompt, with_llama)


def bandwidth(bench: Bench) -> None:
    """One stream's decoding on SmolLM2-1.7B, against only reading its weights."""
    side = bench.enter_context(sides.enginebay("transformers", model=LARGE))
    jobs = load(1, prompt_tokens=16, output_tokens=16).jobs
    steps, reads = [], []
    with _reader(locate(LARGE) / "model.safetensors") as read:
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
