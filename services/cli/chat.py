"""`enginebay chat`."""

import contextlib
import json
import os
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated

import grpc
import typer

from ...common.logs import LEVEL_VARIABLE
from ..localai import backend_pb2 as pb
from ..localai.client import BackendClient, BackendError, spawn_backend
from ..server.parent_watch import SWITCH_VARIABLE
from .arguments import ConfigArgument, EngineArgsArgument, ModelArgument, OptionsArgument, fail
from .conversation import Conversation


def chat(
    model: ModelArgument = None,
    config: ConfigArgument = None,
    option: OptionsArgument = None,
    engine_args: EngineArgsArgument = "",
    addr: Annotated[
        str | None, typer.Option(metavar="HOST:PORT", help="Use a backend that is running.")
    ] = None,
    system: Annotated[str, typer.Option(help="A system message.")] = "",
    tools: Annotated[
        Path | None,
        typer.Option(exists=True, dir_okay=False, help="A JSON array of tools; you type results."),
    ] = None,
    temperature: float = 0.7,
    max_tokens: Annotated[int, typer.Option(help="For each answer; 0 is no limit.")] = 0,
    thinking: Annotated[bool | None, typer.Option(help="[default: the template's]")] = None,
) -> None:
    """Chat in the terminal, over the gRPC contract that LocalAI uses. Ctrl-D leaves."""
    if not (model or config or addr):
        fail("name a model with --model or --config, or a running backend with --addr")
    if (config and (addr or model)) or ((option or engine_args) and not (model or config)):
        fail("--config goes without --model and --addr, and options need a model to load")
    options = pb.PredictOptions(
        Temperature=temperature,
        Tokens=max_tokens,
        Seed=-1,
        Tools=_read_tools(tools) if tools else "",
        Metadata={} if thinking is None else {"enable_thinking": str(thinking).lower()},
    )
    load = pb.ModelOptions(Model=model, Options=option, EngineArgs=engine_args)
    try:
        with _connect(addr, config, load) as client:
            conversation = Conversation(client, options)
            if system:
                conversation.add("system", system)
            _converse(conversation)
    except BackendError as error:
        fail(str(error))
    except grpc.RpcError as error:
        fail(f"the backend did not answer: {error.details()}")


def _read_tools(path: Path) -> str:
    try:
        return json.dumps(json.loads(path.read_bytes() or "[]"))
    except (ValueError, RecursionError) as error:
        fail(f"--tools needs a JSON list of tools, and {path} is not valid JSON: {error}")


@contextlib.contextmanager
def _connect(
    addr: str | None, config: Path | None, load: pb.ModelOptions
) -> Iterator[BackendClient]:
    command = [sys.executable, "-P", "-m", str(__package__)]
    if config:
        command += ["--config", str(config), "--engine-args", load.EngineArgs]
        command += [f"--option={option}" for option in load.Options]
    # Its line for each request would land in the middle of the conversation.
    env = {LEVEL_VARIABLE: "warning", SWITCH_VARIABLE: "on", **os.environ}
    with BackendClient(addr) if addr else spawn_backend(command, env=env) as client:
        if config or load.Model:
            typer.echo(
                f"Loading {config or load.Model} (the first time, it downloads) ...", err=True
            )
        if config:
            client.wait_until_loaded()
        elif load.Model:
            client.load(load)
        yield client


def _converse(conversation: Conversation) -> None:
    with contextlib.suppress(EOFError, KeyboardInterrupt):
        while True:
            if question := _ask(conversation, "user").strip():
                _take_turn(conversation, question)


def _take_turn(conversation: Conversation, question: str) -> None:
    conversation.add("user", question)
    try:
        while calls := conversation.answer():
            for call in calls:
                conversation.add("tool", _ask(conversation, "result"), tool_call_id=call.id)
    except KeyboardInterrupt:
        conversation.take_back_turn()
    except grpc.RpcError as error:
        if error.code() != grpc.StatusCode.INVALID_ARGUMENT:
            raise
        typer.echo(f"refused: {error.details()}", err=True)
        conversation.take_back_turn()


def _ask(conversation: Conversation, speaker: str) -> str:
    if sys.stdin.isatty():
        return input(f"{speaker}> ")
    line = input()
    conversation.show(speaker, line)
    conversation.end_line()
    return line
