"""The CPU peers as sides of a comparison. Their converted models stay in their environment."""

import contextlib
import json
import os
import socket
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from enginebay.common.text.tokenizer import Tokenizer
from enginebay.services.bench.load import Run, Trace
from enginebay.services.bench.summary import Summary
from enginebay.services.bench.workload import Job

from .. import models, sides
from ..compare import Side

HERE = Path(__file__).parent
HOME = sides.ROOT / ".venvs" / "peers"
PYTHON = str(HOME / "bin" / "python")
LLAMA_CPP_SOURCE = HOME / "source" / "vendor" / "llama.cpp"
OPENVINO_EXPORTER = HOME / "bin" / "optimum-cli"
# OpenVINO's tools send no usage reports under CI.
ENVIRONMENT = os.environ | {"CI": "true", "NNCF_CI": "1"}


def gguf_file(model: str, kind: str) -> Path:
    """The model as llama.cpp's converter and quantizer write it. `kind` is a name like Q4_K_M."""

    def convert(target: Path) -> None:
        if kind != "BF16":
            quantize(gguf_file(model, "BF16"), target, kind)
            return
        command = [sys.executable, LLAMA_CPP_SOURCE / "convert_hf_to_gguf.py", "--outtype", "bf16"]
        command += ["--no-mtp"] if model in models.SHAPES else []
        _run(*command, "--outfile", target, models.checkpoint(model))

    return _converted(f"{model}-{kind}.gguf", convert)


def quantize(source: Path, target: Path, kind: str) -> None:
    _llama_tool("quantize", source, target, kind)


def llama_cpp(model: str, kind: str) -> contextlib.AbstractContextManager[Side]:
    return _side("llama.cpp", model, gguf_file(model, kind))


def llama_cpp_logits(file: Path, passages: list[list[int]]) -> NDArray[np.float32]:
    with tempfile.TemporaryDirectory() as folder:
        np.save(token_ids := Path(folder, "token_ids.npy"), passages)
        _llama_tool("logits", file, token_ids, logits := Path(folder, "logits.npy"))
        return np.load(logits)


def openvino(model: str, kind: str) -> contextlib.AbstractContextManager[Side]:
    """`kind` is fp16 or int8."""
    command = [OPENVINO_EXPORTER, "export", "openvino", "--model", models.checkpoint(model)]
    command += ["--task", "text-generation-with-past", "--weight-format", kind]
    return _side("openvino", model, _converted(f"{model}-{kind}", lambda to: _run(*command, to)))


def _converted(name: str, convert: Callable[[Path], None]) -> Path:
    path = models.STORE / name
    if not path.exists():
        path.parent.mkdir(exist_ok=True)
        convert(draft := path.with_name(f"{path.name}.draft"))
        draft.rename(path)
    return path


def _llama_tool(*arguments: str | Path) -> None:
    _run(PYTHON, HERE / "llama_tools.py", *arguments)


def _run(*command: str | Path) -> None:
    result = subprocess.run(command, env=ENVIRONMENT, capture_output=True, text=True)
    if result.returncode:
        raise SystemExit(f"{command[0]} failed:\n{result.stderr[-2000:]}")


@contextlib.contextmanager
def _side(name: str, model: str, path: Path) -> Iterator[Side]:
    """It times itself and is given ids, so it pays for no transport, tokenizer or sampler."""
    tokenizer = Tokenizer.load(str(models.checkpoint(model)))
    ours, theirs = socket.socketpair()
    command = [PYTHON, str(HERE / "serve.py"), str(theirs.fileno()), name, str(path)]
    command.append(str(sides.THREADS))
    with ours, sides.logged(command, ENVIRONMENT, pass_fds=[theirs.fileno()]) as process:
        theirs.close()
        answers = ours.makefile()
        load_seconds = float(answers.readline())

        def run(jobs: list[Job], concurrency: int) -> Summary:
            assert concurrency == len(jobs), "a peer runs all of its jobs at once"
            prompts = [tokenizer.encode(job.text) for job in jobs]
            length, count = min(map(len, prompts)), jobs[0].max_tokens
            ours.sendall(json.dumps([[ids[:length] for ids in prompts], count]).encode() + b"\n")
            times = json.loads(answers.readline())
            traces = [Trace(0, times, times[-1], count, length) for _ in jobs]
            return Summary.of(Run(traces, times[-1]))

        yield Side(process.pid, run, load_seconds)
