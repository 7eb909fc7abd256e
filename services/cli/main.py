"""The entry point. Only the command that runs is imported, so each starts quickly."""

import importlib
import io
import os
import sys
from collections.abc import Iterable
from importlib import metadata
from typing import Any

import typer

from .arguments import ENGINE_VARIABLE, current_engine, fail

COMMANDS = ("serve", "chat", "parse", "register", "doctor", "bench", "doctor_worker")
HELP = """One LocalAI backend for transformers, vLLM, SGLang and TensorRT-LLM.

With no command, the arguments are those of `serve`. `--engine NAME` goes with any command.
"""


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        # A model's text or a file's name may hold what the terminal's encoding lacks.
        sys.stdout.reconfigure(errors="backslashreplace")
    args = _take_engine(sys.argv[1:])
    if args == ["--version"]:
        typer.echo(f"enginebay {metadata.version('enginebay')}")
        return
    if not args or (args[0].startswith("-") and args[0] not in ("--help", "-h")):
        args.insert(0, "serve")
    if _is_for_vllm(args):
        from ...backends.vllm.cli import exec_vllm

        exec_vllm(args)
    _refuse_second_model(args)
    _build_app(args[:1] if args[0] in COMMANDS else COMMANDS)(args, prog_name="enginebay")


def _take_engine(args: list[str]) -> list[str]:
    """Move `--engine NAME` to the environment, where run.sh puts it too."""
    rest = []
    words = iter(args)
    for word in words:
        flag, _, value = word.partition("=")
        if flag == "--engine":
            os.environ[ENGINE_VARIABLE] = value or next(words, "")
        else:
            rest.append(word)
    return rest


def _refuse_second_model(args: list[str]) -> None:
    """The parser would keep the last value of a flag, and drop the others in silence."""
    flags = [word.partition("=")[0] for word in args]
    for flag in ("--config", "--model"):
        if flags.count(flag) > 1:
            fail(
                f"{flag} is given twice, and takes one value; one process serves one model, so "
                "start another, or put the models behind LocalAI"
            )


def _is_for_vllm(args: list[str]) -> bool:
    """`local-ai p2p-worker vllm` runs the vllm backend's run.sh with vLLM's own `serve MODEL`.

    That differs from ours only by its flags, such as --data-parallel-size.
    """
    has_model = len(args) > 1 and args[0] == "serve" and not args[1].startswith("-")
    if not (has_model and current_engine() == "vllm"):
        return False
    group: Any = typer.main.get_command(_build_app(["serve"]))
    ours = {"--help", *(flag for option in group.commands["serve"].params for flag in option.opts)}
    return any(word.startswith("--") and word.partition("=")[0] not in ours for word in args)


def _build_app(commands: Iterable[str]) -> typer.Typer:
    app = typer.Typer(
        add_completion=False,
        pretty_exceptions_enable=False,
        # Plain output keeps a usage error's cause on the last line, which LocalAI quotes.
        rich_markup_mode=None,
        context_settings={"help_option_names": ["-h", "--help"]},
    )
    app.callback(help=HELP)(lambda: None)
    for name in commands:
        command = getattr(importlib.import_module(f".{name}", __package__), name)
        app.command(name, hidden=name == "doctor_worker")(command)
    return app
