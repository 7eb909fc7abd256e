"""Two ways to change SGLang, which both fail the load when their target has moved."""

import functools
import inspect
from collections.abc import Callable
from typing import Any, TypeVar

T = TypeVar("T", bound=type)


def around(owner: Any, name: str) -> Callable[[Callable[..., Any]], None]:
    """Route calls of `owner.name` to the decorated function, which gets the original first."""
    original = _find(owner, name)

    def install(replacement: Callable[..., Any]) -> None:
        @functools.wraps(original)
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            return replacement(original, *args, **kwargs)

        setattr(owner, name, wrapper)

    return install


def overrides_only(cls: T) -> T:
    """Check that every method of a subclass overrides one, since SGLang would call no other."""
    for name, member in vars(cls).items():
        if inspect.isfunction(member) or isinstance(member, classmethod):
            _find(cls.__mro__[1], name)
    return cls


def _find(owner: Any, name: str) -> Any:
    try:
        return getattr(owner, name)
    except AttributeError:
        raise ImportError(f"{owner.__name__} has no {name}") from None
