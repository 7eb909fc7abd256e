"""Lists what a program can rely on, one fact to a line.

At each release, `python -m tests.released.surface > tests/released/surface.txt` records the list.
"""

import importlib
import inspect
import re
import sys
from pathlib import Path

import typer.main

from enginebay.common.config import options, schema
from enginebay.common.limits import Limits
from enginebay.services.cli import main

STUBS = ("localai.backend_pb2", "completion.completion_pb2")
MODULES = ("cli.conversation", "localai.client")


def describe():
    return sorted({*_commands(), *_options(), *_variables(), *_messages(), *_python()})


def _commands():
    for name, command in typer.main.get_command(main._build_app(main.COMMANDS)).commands.items():
        for parameter in command.params:
            is_flag = parameter.param_type_name == "option"
            spellings = [*parameter.opts, *parameter.secondary_opts] if is_flag else ["ARGUMENT"]
            yield from (f"command {name} {spelling}" for spelling in spellings)


def _options():
    fields = [f for s in (schema.Settings, schema.Options, Limits) for f in s.__struct_fields__]
    yield from (f"option {name}" for name in fields)
    yield from (f"option {name} is {meaning}" for name, meaning in options.SYNONYMS.items())
    yield from (f"option {name} is not {meaning}" for name, meaning in options.ANTONYMS.items())


def _variables():
    for layer in ("common", "services"):
        folder = Path(importlib.import_module(f"enginebay.{layer}").__file__).parent
        for path in folder.rglob("*.py"):
            names = re.findall(r'"((?:ENGINEBAY|LOCALAI)_[A-Z_]+)"', path.read_text())
            yield from (f"variable {name}" for name in names)


def _messages():
    for stub in STUBS:
        file = importlib.import_module(f"enginebay.services.{stub}").DESCRIPTOR
        for service in file.services_by_name.values():
            for method in service.methods:
                reply = ("stream " if method.server_streaming else "") + method.output_type.name
                yield f"rpc {stub} {method.full_name}({method.input_type.name}) {reply}"
        for message in file.message_types_by_name.values():
            for field in message.fields:
                yield f"field {field.full_name} = {field.number}, type {field.type}"


def _python():
    for name in MODULES:
        module = importlib.import_module(f"enginebay.services.{name}")
        for member in _public(module):
            if member.__module__ == module.__name__:
                yield f"python {name}.{member.__name__}"
                for function in _public(member) if inspect.isclass(member) else [member]:
                    for place, parameter in enumerate(inspect.signature(function).parameters):
                        yield f"python {name}.{function.__qualname__} takes {parameter} at {place}"


def _public(owner):
    return [
        member
        for name, member in vars(owner).items()
        if (name == "__init__" or not name.startswith("_"))
        and (inspect.isfunction(member) or inspect.isclass(member))
    ]


if __name__ == "__main__":
    sys.stdout.write("".join(f"{line}\n" for line in describe()))
