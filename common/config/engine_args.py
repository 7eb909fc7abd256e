"""Passes an engine-specific argument to the engine, or warns of it, or refuses it."""

import difflib
import logging
from collections.abc import Collection, Iterable
from typing import Any

from ..errors import LoadError
from ..limits import Limits
from .engines import ENGINE_TABLE
from .options import ANTONYMS, SYNONYMS
from .schema import ModelConfig, Options, Rope, Settings

log = logging.getLogger(__name__)

NEAR = 0.8
"""The similarity at which one name counts as a misspelling of another: four letters in five."""
SHARED_KEYS = (
    *(name for struct in (Settings, Rope, Options, Limits) for name in struct.__struct_fields__),
    *SYNONYMS,
    *ANTONYMS,
)


def is_known_key(key: str) -> bool:
    """Whether it is a setting that engines share, or one that tunes any of them."""
    return key in SHARED_KEYS or any(key in e.tuning_keys.split() for e in ENGINE_TABLE.values())


def select_engine_args(config: ModelConfig, accepted: Collection[str]) -> dict[str, Any]:
    """Return the model's arguments that are in `accepted`. Any other warns or fails the load."""
    selected: dict[str, Any] = {}
    for key, value in config.engine_args.items():
        owners = [name for name, entry in ENGINE_TABLE.items() if key in entry.tuning_keys.split()]
        if key in accepted:
            selected[key] = value
        elif key.startswith("no_") and key[3:] in accepted and value is True:
            selected[key[3:]] = False
        elif config.engine in owners:
            log.warning("ignoring %r: this version of %s does not take it", key, config.engine)
        elif owners:
            log.warning("ignoring %r: it tunes %s, not %s", key, owners[0], config.engine)
        elif key in config.optional_args:
            hint = _hint(key, accepted)
            log.log(level_of(hint), "ignoring the unknown option %r%s", key, hint)
        else:
            raise LoadError(
                f"{key!r} is not an argument of the {config.engine} engine"
                f"{_hint(key, accepted) or '; remove it'}"
            )
    return selected


def did_you_mean(word: str, known: Iterable[str]) -> str:
    """A clause to end an error message with, or nothing if no name is near."""
    names = {_letters(name): name for name in known}
    letters = _letters(word)
    # In a short word two swapped letters score low, so the same letters in any order count too.
    matches = difflib.get_close_matches(letters, names, n=1, cutoff=NEAR) or [
        name for name in names if sorted(name) == sorted(letters)
    ]
    return f"; did you mean {names[matches[0]]!r}?" if matches else ""


def level_of(hint: str) -> int:
    """An unknown name may be meant for another program, but a misspelt one is a mistake."""
    return logging.ERROR if hint else logging.WARNING


def _letters(name: str) -> str:
    return name.lower().replace("_", "").replace("-", "")


def _hint(key: str, accepted: Iterable[str]) -> str:
    return did_you_mean(key, [*accepted, *SHARED_KEYS])
