"""The Jinja environment that chat templates are written for.

It matches transformers' own, which a test checks. Importing that one would slow every start.
Templates come with checkpoints and are not trusted, so they run in Jinja's sandbox.
"""

import json
from datetime import datetime
from typing import Any, NoReturn, cast

import jinja2
from jinja2 import nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.utils import Namespace

from ..errors import LoadError


class _GenerationTag(Extension):
    """`{% generation %}` marks the assistant's tokens for training, and renders as its body."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
        return nodes.Scope(body, lineno=line)


class _PublicNamespace(Namespace):
    """Refuses names with a leading underscore, which would let a template plant special methods."""

    def __init__(self, /, *args: Any, **kwargs: Any) -> None:
        super().__init__()
        for name, value in dict[Any, Any](*args, **kwargs).items():
            self[name] = value

    def __setitem__(self, name: str, value: Any) -> None:
        if str(name).startswith("_"):
            raise jinja2.TemplateError(f"a namespace cannot hold the private name {name!r}")
        super().__setitem__(name, value)


class _DictFactory:
    """`dict` as templates use it, without the other attributes of the class."""

    def __call__(self, /, *args: Any, **kwargs: Any) -> dict[Any, Any]:
        return dict[Any, Any](*args, **kwargs)

    def fromkeys(self, keys: Any, value: Any = None) -> dict[Any, Any]:
        return dict.fromkeys(keys, value)


def _to_json(
    value: Any,
    ensure_ascii: bool = False,
    indent: int | None = None,
    separators: tuple[str, str] | None = None,
    sort_keys: bool = False,
) -> str:
    """Jinja's own filter escapes HTML and sorts keys, which no model was trained on."""
    return json.dumps(
        value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys
    )


def _raise_exception(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _format_now(format: str) -> str:
    return datetime.now().strftime(format)


def _new_environment() -> jinja2.Environment:
    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationTag, loopcontrols]
    )
    cast(Any, environment).filters["tojson"] = _to_json
    cast(Any, environment).globals.update(
        raise_exception=_raise_exception,
        strftime_now=_format_now,
        namespace=_PublicNamespace,
        dict=_DictFactory(),
    )
    return environment


_ENVIRONMENT = _new_environment()
GLOBAL_NAMES = frozenset[str](cast(Any, _ENVIRONMENT).globals)


def compile_template(source: str) -> jinja2.Template:
    try:
        return _ENVIRONMENT.from_string(source)
    except jinja2.TemplateSyntaxError as error:
        raise LoadError(f"the chat template has an error on line {error.lineno}: {error}") from None
