"""What the commands have in common."""

import os
import sys
from pathlib import Path
from typing import Annotated, NoReturn

import typer

from ...backends import ENGINES, SCRIPTED

ENGINE_VARIABLE = "ENGINEBAY_ENGINE"

ModelPositional = Annotated[
    str | None, typer.Argument(metavar="[MODEL]", help="A hub id or a folder.", show_default=False)
]
ModelArgument = Annotated[
    str | None, typer.Option("--model", metavar="ID_OR_DIR", help="A hub id or a folder.")
]
ConfigArgument = Annotated[
    Path | None, typer.Option("--config", metavar="YAML", help="A model's YAML, as LocalAI has it.")
]
OptionsArgument = Annotated[
    list[str] | None,
    typer.Option("--option", "-o", metavar="KEY=VALUE", help="As in `options:`; repeatable."),
]
EngineArgsArgument = Annotated[
    str, typer.Option("--engine-args", metavar="JSON", help="As in `engine_args:`.")
]


def current_engine() -> str:
    engine = os.environ.get(ENGINE_VARIABLE, ENGINES[0])
    if engine not in (*ENGINES, SCRIPTED):
        fail(f"there is no engine named {engine!r}; choose from {', '.join(ENGINES)}")
    return engine


def only_model(positional: str | None, flag: str | None) -> str | None:
    if positional and flag:
        fail("the model is named twice; give either MODEL or --model")
    return positional or flag


def fail(message: str) -> NoReturn:
    typer.echo(f"enginebay: {message}", err=True)
    sys.exit(1)


def hide_torch() -> None:
    """Keep torch out of this process, which needs transformers only for tokenizers.

    transformers imports torch if it can find it, which costs seconds and hundreds of megabytes
    that Free could never return. transformers 5 has no setting for this (`USE_TORCH` is gone), so
    this uses Python's documented way to make a module look absent: None in `sys.modules`.
    """
    sys.modules["torch"] = None  # pyright: ignore[reportArgumentType]
    os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")
