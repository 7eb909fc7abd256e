"""What Enginebay costs in front of vLLM and SGLang."""

import tempfile
from collections.abc import Mapping
from typing import Any

from enginebay.common.config.hub import locate
from enginebay.services.bench.workload import Workload

from . import sides
from .compare import Bench, Load


def vllm(bench: Bench) -> None:
    """vLLM through Enginebay, against `AsyncLLM` in process and `vllm serve`."""
    env = sides.environment("vllm")
    arguments = sides.default_arguments(env)
    arguments |= {"max_model_len": sides.CONTEXT, "disable_log_stats": True}
    command = ["vllm", "serve", str(locate(sides.SMOLLM)), *_flags(arguments)]
    bench.add("in process", sides.in_process("Vllm", env, **arguments))
    bench.add("its HTTP server", sides.http_server(command, env))
    _compare_with_enginebay(bench, "vllm", env)


def sglang(bench: Bench) -> None:
    """SGLang through Enginebay, against its `Engine` in process and its own server."""
    env = sides.environment("sglang")
    arguments = sides.default_arguments(env)
    arguments |= {"context_length": sides.CONTEXT, "sleep_on_idle": True, "log_level": "error"}
    command = ["python", "-m", "sglang.launch_server", "--model-path", str(locate(sides.SMOLLM))]
    folder = bench.enter_context(tempfile.TemporaryDirectory())

    def on_loopback(name: str) -> dict[str, str]:
        """torch's rendezvous would listen on every interface."""
        return env | {"SGLANG_DISTRIBUTED_INIT_METHOD_OVERRIDE": f"file://{folder}/{name}"}

    bench.add("in process", sides.in_process("Sglang", on_loopback("engine"), **arguments))
    server = sides.http_server([*command, *_flags(arguments)], on_loopback("server"))
    bench.add("its HTTP server", server)
    _compare_with_enginebay(bench, "sglang", env)


def _compare_with_enginebay(bench: Bench, engine: str, env: Mapping[str, str]) -> None:
    bench.add("Enginebay", sides.enginebay(engine, env=env))
    for count in (1, 16):
        # Short prompts, as reading one takes long on a CPU and would hide what each token costs.
        workload = Workload(num_requests=count, prompt_tokens=16, output_tokens=32)
        bench.compare(f"{engine}, {count} at once", Load(workload.jobs, count))


def _flags(arguments: Mapping[str, Any]) -> list[str]:
    flags = {f"--{key.replace('_', '-')}": value for key, value in arguments.items()}
    return [flag if value is True else f"{flag}={value}" for flag, value in flags.items()]
