"""The embedded engine against the other Python engines, and what its own features gain."""

from enginebay.services.bench.workload import Job, Kind, Workload

from . import sides
from .compare import Bench, Load, console, first_token_ms
from .cpu import load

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


def embedded(bench: Bench) -> None:
    """The embedded engine against transformers' own loops and vLLM's CPU build."""
    env = sides.environment("transformers", sides.THREADS)
    bench.add("generate()", sides.in_process("Generate", env, dtype="float32"))
    batching = sides.in_process("ContinuousBatching", env, dtype="float32")
    bench.add("transformers' batching", batching)
    bench.add("Enginebay", sides.enginebay("transformers", env=env))
    if sides.is_installed("vllm"):
        env = sides.environment("vllm", sides.THREADS)
        arguments = sides.default_arguments(env) | {"max_model_len": sides.CONTEXT}
        bench.add("vLLM", sides.in_process("Vllm", env, disable_log_stats=True, **arguments))
    names = list(bench.sides)
    bench.compare("1 stream", load(1), [names[0], *names[2:]])
    bench.compare("16 streams", load(16), names[1:])


def speculation(bench: Bench) -> None:
    """Prompt lookup on an edit that copies most of its prompt, and on text that does not."""
    for name, count in (("Without speculation", 0), ("By default", None)):
        arguments = {"num_speculative_tokens": count, "enable_prefix_caching": False}
        bench.add(name, sides.enginebay("transformers", **arguments))
    bench.compare("A copy-heavy edit", Load(lambda _: [Job(EDIT, 96)], concurrency=1))
    story = "<|im_start|>user\nTell a story about a lighthouse.<|im_end|>\n<|im_start|>assistant\n"
    bench.compare("A story", Load(lambda _: [Job(story, 96)], concurrency=1))
    bench.compare("No repeats", load(1))


def prefix(bench: Bench) -> None:
    """The first token after a 1,500-token prefix, new and repeated."""
    client, pid = bench.enter_context(sides.backend("transformers"))
    side = sides.remote(client.address, pid)
    workload = Workload(
        kind=Kind.PREFIX, num_requests=2, prefix_tokens=1500, prompt_tokens=8, output_tokens=1
    )
    for number in range(bench.rounds):
        new, repeated = (first_token_ms(side.run([job], 1)) for job in workload.jobs(number))
        console.print(f"new {new:,.0f} ms, repeated {repeated:,.0f} ms: {new / repeated:.0f}x")
