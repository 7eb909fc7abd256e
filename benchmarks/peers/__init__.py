"""The CPU peers as sides of a comparison. Their converted models stay in their environment."""

import contextlib
import json
import os
import socket
import subprocess
from collections.abc import Callable, Iterator
from pathlib import Path

from enginebay.common.config.hub import locate
from enginebay.common.text.tokenizer import Tokenizer
from enginebay.services.bench.load import Run, Trace
from enginebay.services.bench.summary import Summary
from enginebay.services.bench.workload import Job

from .. import sides
from ..compare import Side

HERE = Path(__file__).parent
HOME = sides.ROOT / ".venvs" / "peers"
PYTHON = str(HOME / "bin" / "python")
# OpenVINO's tools send no usage reports under CI.
ENVIRONMENT = os.environ | {"CI": "true", "NNCF_CI": "1"}


def llama_cpp(model: str, kind: str) -> contextlib.AbstractContextManager[Side]:
    """`kind` is F16, BF16, Q8_0 or Q4_0."""
    from .gguf_file import write_gguf

    path = source = _converted(model, "F16", lambda to: write_gguf(locate(model), to))
    if kind != "F16":
        path = _converted(
            model, kind, lambda to: _run(PYTHON, HERE / "quantize.py", source, to, kind)
        )
    return _side("llama.cpp", model, path)


def openvino(model: str, kind: str) -> contextlib.AbstractContextManager[Side]:
    """`kind` is fp16 or int8."""
    command = [HOME / "bin" / "optimum-cli", "export", "openvino", "--model", locate(model)]
    command += ["--task", "text-generation-with-past", "--weight-format", kind]
    return _side("openvino", model, _converted(model, kind, lambda to: _run(*command, to)))


def _converted(model: str, kind: str, convert: Callable[[Path], None]) -> Path:
    path = HOME / "models" / f"{Path(model).name}-{kind}"
    if not path.exists():
        path.parent.mkdir(exist_ok=True)
        convert(draft := path.with_name(f"{path.name}.draft"))
        draft.rename(path)
    return path


def _run(*command: str | Path) -> None:
    result = subprocess.run(command, env=ENVIRONMENT, capture_output=True, text=True)
    if result.returncode:
        raise SystemExit(f"{command[0]} failed:\n{result.stderr[-2000:]}")


@contextlib.contextmanager
def _side(name: str, model: str, path: Path) -> Iterator[Side]:
    """It times itself and is given ids, so it pays for no transport, tokenizer or sampler."""
    tokenizer = Tokenizer.load(str(locate(model)))
    ours, theirs = socket.socketpair()
    command = [PYTHON, str(HERE / "serve.py"), str(theirs.fileno()), name, str(path)]
    command.append(str(sides.THREADS))
    with ours, sides.logged(command, ENVIRONMENT, pass_fds=[theirs.fileno()]) as process:
        theirs.close()
        answers = ours.makefile()

        def run(jobs: list[Job], concurrency: int) -> Summary:
            assert concurrency == len(jobs), "a peer runs all of its jobs at once"
            prompts = [tokenizer.encode(job.text) for job in jobs]
            length, count = min(map(len, prompts)), jobs[0].max_tokens
            ours.sendall(json.dumps([[ids[:length] for ids in prompts], count]).encode() + b"\n")
            times = json.loads(answers.readline())
            traces = [Trace(0, times, times[-1], count, length) for _ in jobs]
            return Summary.of(Run(traces, times[-1]))

        yield Side(process.pid, run)
