"""Two ways to change SGLang. Both fail the load if their target has moved or changed.

A replacement names its parameters as SGLang does, and that is what the target is checked against.
"""

import functools
import inspect
from collections.abc import Callable
from inspect import Parameter
from typing import Any, TypeVar

T = TypeVar("T", bound=type)

POSITIONAL = (Parameter.POSITIONAL_ONLY, Parameter.POSITIONAL_OR_KEYWORD)
VARIADIC = (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD)


def around(owner: Any, name: str) -> Callable[[Callable[..., Any]], None]:
    """Route calls of `owner.name` to the decorated function, which gets the original first."""
    original = _find(owner, name)

    def install(replacement: Callable[..., Any]) -> None:
        _check_signature(owner, name, functools.partial(replacement, original))

        @functools.wraps(original)
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            return replacement(original, *args, **kwargs)

        setattr(owner, name, wrapper)

    return install


def overrides_only(cls: T) -> T:
    """Check that every method of a subclass overrides one, since SGLang would call no other."""
    for name, member in vars(cls).items():
        if inspect.isfunction(member) or isinstance(member, classmethod):
            _check_signature(cls.__mro__[1], name, getattr(cls, name))
    return cls


def _find(owner: Any, name: str) -> Any:
    try:
        return getattr(owner, name)
    except AttributeError:
        raise ImportError(f"{owner.__name__} has no {name}") from None


def _check_signature(owner: Any, name: str, replacement: Callable[..., Any]) -> None:
    actual, expected = _parameters(_find(owner, name)), _parameters(replacement)
    if not _can_stand_in(expected, actual):
        raise ImportError(
            f"{owner.__name__}.{name} takes {_describe(actual)}, "
            f"and Enginebay's patch expects {_describe(expected)}"
        )


def _can_stand_in(ours: list[Parameter], theirs: list[Parameter]) -> bool:
    """Whether all that we name is still there, in its place, and we take whatever else is."""
    for place, parameter in enumerate(ours):
        candidates = theirs[place : place + 1] if parameter.kind in POSITIONAL else theirs
        if parameter.kind not in VARIADIC and parameter.name not in (p.name for p in candidates):
            return False
    names, kinds = {p.name for p in ours}, {p.kind for p in ours}
    return all(
        (Parameter.VAR_POSITIONAL if p.kind in POSITIONAL else Parameter.VAR_KEYWORD) in kinds
        for p in theirs
        if p.name not in names and p.kind not in VARIADIC
    )


def _parameters(function: Callable[..., Any]) -> list[Parameter]:
    return list(inspect.signature(function).parameters.values())


def _describe(parameters: list[Parameter]) -> str:
    return str(inspect.Signature([Parameter(p.name, p.kind) for p in parameters]))
