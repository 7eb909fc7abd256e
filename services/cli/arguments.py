"""What the commands have in common."""

import os
import sys
from pathlib import Path
from typing import Annotated, NoReturn

import typer

from ...backends import ENGINES, SCRIPTED

ENGINE_VARIABLE = "ENGINEBAY_ENGINE"
MODEL_HELP = "A hub id, a folder, a GGUF file, or one on the hub as org/name:Q4_K_M."

ModelPositional = Annotated[
    str | None, typer.Argument(metavar="[MODEL]", help=MODEL_HELP, show_default=False)
]
ModelArgument = Annotated[str | None, typer.Option("--model", metavar="MODEL", help=MODEL_HELP)]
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


def find_sibling(folder: Path, name: str) -> Path | None:
    """LocalAI's `models` or `backends` folder: by LocalAI's variables, or else beside `folder`."""
    for variable in (f"LOCALAI_{name.upper()}_PATH", f"{name.upper()}_PATH"):
        if given := os.environ.get(variable):
            return Path(given).resolve()
    sibling = Path(os.path.abspath(folder)).parent / name
    is_source_code = os.path.exists(sibling / "__init__.py")  # Enginebay has a `backends` too.
    return sibling.resolve() if os.path.isdir(sibling) and not is_source_code else None


def fail(message: str) -> NoReturn:
    typer.echo(f"enginebay: {message}", err=True)
    sys.exit(1)
