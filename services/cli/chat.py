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

from ...common.config.engine_args import did_you_mean
from ...common.logs import LEVEL_VARIABLE
from ..localai import backend_pb2 as pb
from ..localai.client import BackendClient, BackendError, spawn_backend
from ..server.parent_watch import SWITCH_VARIABLE
from .arguments import (
    ConfigArgument,
    EngineArgsArgument,
    ModelArgument,
    ModelPositional,
    OptionsArgument,
    fail,
    only_model,
)
from .conversation import Conversation
from .keyboard import Keyboard

COMMANDS = ("/clear", "/system", "/image", "/help", "/exit")
HELP = """\
/clear         Forget the conversation, but for the system message
/system TEXT   Set the system message; with no text, remove it
/image PATH    Show the model an image, from the next message until /clear
/exit          Leave, as Ctrl-D does
Ctrl-C stops an answer. Alt-Enter starts a new line, and the arrow keys recall earlier messages."""
REFUSALS = grpc.StatusCode.INVALID_ARGUMENT, grpc.StatusCode.RESOURCE_EXHAUSTED


def chat(
    named_model: ModelPositional = None,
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
    history: Annotated[bool, typer.Option(help="Remember what you type, for later chats.")] = True,
) -> None:
    """Chat in the terminal, over the gRPC contract that LocalAI uses. /help lists the commands."""
    model = only_model(named_model, model)
    if not (model or config or addr):
        fail("name a model as MODEL or with --config, or a running backend with --addr")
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
            conversation.set_system(system)
            _converse(conversation, Keyboard(conversation, saves_history=history))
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


def _converse(conversation: Conversation, keyboard: Keyboard) -> None:
    if keyboard.is_terminal:
        typer.echo("/help lists the commands. Ctrl-D leaves.", err=True)
    while True:
        try:
            line = keyboard.ask("user").strip()
            if line and not _obey(conversation, line):
                _take_turn(conversation, keyboard, line)
        except KeyboardInterrupt:
            if not keyboard.is_terminal:
                return
        except EOFError:
            return


def _obey(conversation: Conversation, line: str) -> bool:
    """Whether the line was a command. Other such words, like /think, go to the model."""
    word, *rest = line.split(maxsplit=1)
    argument = "".join(rest)
    match word:
        case "/clear":
            conversation.clear()
        case "/system":
            conversation.set_system(argument)
        case "/image":
            _attach_image(conversation, argument)
        case "/help":
            typer.echo(HELP, err=True)
        case "/exit" | "/quit":
            raise EOFError
        case _ if word.startswith("/") and (hint := did_you_mean(word, COMMANDS)):
            typer.echo(f"there is no command {word}{hint}", err=True)
        case _:
            return False
    return True


def _attach_image(conversation: Conversation, text: str) -> None:
    # A terminal quotes or escapes the name of a file that is dragged onto it.
    path = Path(os.path.expanduser(text.strip("'\"").replace("\\ ", " ")))
    try:
        conversation.attach_image(path.read_bytes())
    except (OSError, ValueError) as error:
        typer.echo(f"/image needs the path of an image file: {error}", err=True)


def _take_turn(conversation: Conversation, keyboard: Keyboard, question: str) -> None:
    conversation.add("user", question)
    try:
        while calls := conversation.answer():
            for call in calls:
                conversation.add("tool", keyboard.ask("result"), tool_call_id=call.id)
    except KeyboardInterrupt:  # While a call awaited its result.
        conversation.take_back_turn()
    except grpc.RpcError as error:
        if error.code() not in REFUSALS:
            raise
        typer.echo(f"refused: {error.details()}", err=True)
        conversation.take_back_turn()
