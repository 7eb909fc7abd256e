"""The embedded engine on a CPU, against the other ways to serve the same checkpoint."""

import contextlib
import os
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

from enginebay.common.config.hub import locate
from enginebay.services.bench.workload import Job, Kind, Workload

from . import sides
from .compare import Bench, Load, Results, Side, console, first_token_ms, processes

THREADS = len(os.sched_getaffinity(0))
ONE_STREAM = Load(Workload(num_requests=1).jobs, concurrency=1)
SIXTEEN_STREAMS = Load(Workload(num_requests=16).jobs, concurrency=16)
EDIT = '''<|im_start|>user
Rename the function to `summarize` and change nothing else.

```python
def report(orders):
    """Return the number of orders, their total price and the largest one."""
    count = 0
    total = 0.0
    largest = None
    for order in orders:
        if order.cancelled:
            continue
        count += 1
        total += order.price * order.quantity
        if largest is None or order.price > largest.price:
            largest = order
    return {"count": count, "total": round(total, 2), "largest": largest}
```<|im_end|>
<|im_start|>assistant
```python
def summarize(orders):'''


def embedded(bench: Bench) -> dict[str, Results]:
    """The embedded engine against transformers, vLLM and llama-server."""
    env = sides.environment("transformers", THREADS)
    bench.add("generate()", sides.in_process("Generate", env, dtype="float32"))
    batching = sides.in_process("ContinuousBatching", env, dtype="float32")
    bench.add("transformers' batching", batching)
    bench.add("Enginebay", sides.enginebay("transformers", env=env, dtype="float32"))
    bench.add("Enginebay, int8", sides.enginebay("transformers", env=env, quantization="int8"))
    if sides.is_installed("vllm"):
        env = sides.environment("vllm", THREADS)
        arguments = sides.default_arguments(env) | {"max_model_len": sides.CONTEXT}
        bench.add("vLLM", sides.in_process("Vllm", env, disable_log_stats=True, **arguments))
    if shutil.which("llama-server"):
        for kind in ("F16", "Q8_0"):
            bench.add(f"llama-server, {kind}", _llama_server(kind))
    else:
        console.print("llama-server is not on PATH, so it is left out")
    names = list(bench.sides)
    return {
        "1 stream": bench.compare("1 stream", ONE_STREAM, [names[0], *names[2:]]),
        "16 streams": bench.compare("16 streams", SIXTEEN_STREAMS, names[1:]),
    }


def speculation(bench: Bench) -> None:
    """Prompt lookup on an edit that copies most of its prompt, and on text that does not."""
    env = sides.environment("transformers", THREADS)
    bench.add("generate()", sides.in_process("Generate", env, dtype="float32"))
    for name, count in (("Enginebay", 0), ("Enginebay, guessing 16", 16)):
        arguments = {"num_speculative_tokens": count, "enable_prefix_caching": False}
        bench.add(name, sides.enginebay("transformers", env=env, dtype="float32", **arguments))
    bench.compare("A copy-heavy edit", Load(lambda _: [Job(EDIT, 96)], concurrency=1))
    story = "<|im_start|>user\nTell a story about a lighthouse.<|im_end|>\n<|im_start|>assistant\n"
    bench.compare("A story", Load(lambda _: [Job(story, 96)], concurrency=1))


def prefix(bench: Bench) -> None:
    """The first token after a 1,500-token prefix, new and repeated; and resident memory."""
    client, pid = bench.enter_context(sides.backend("transformers", dtype="float32"))
    side = sides.remote(client.address, pid)
    workload = Workload(
        kind=Kind.PREFIX, num_requests=2, prefix_tokens=1500, prompt_tokens=8, output_tokens=1
    )
    for number in range(bench.rounds):
        new, repeated = (first_token_ms(side.run([job], 1)) for job in workload.jobs(number))
        console.print(f"new {new:,.0f} ms, repeated {repeated:,.0f} ms: {new / repeated:.0f}x")
    side.run(SIXTEEN_STREAMS.jobs("memory"), SIXTEEN_STREAMS.concurrency)
    sizes = client.call("Status").memory.breakdown
    resident = sum(process.memory_info().rss for process in processes(side))
    console.print(
        f"resident {resident / 1e6:,.0f} MB, with weights of {sizes['weights'] / 1e6:,.0f} MB "
        f"and a KV budget of {sizes['kv_cache'] / 1e6:,.0f} MB"
    )


@contextlib.contextmanager
def _llama_server(kind: str) -> Iterator[Side]:
    from .baselines.gguf_file import write_gguf

    with tempfile.TemporaryDirectory() as folder:
        write_gguf(locate(sides.SMOLLM), path := Path(folder, "model.gguf"), kind)
        command = ["llama-server", "--model", str(path), "--threads", str(THREADS)]
        command += ["--parallel", "16", "--ctx-size", "8192", "--cache-ram", "0"]
        with sides.http_server(command, os.environ) as side:
            yield side
