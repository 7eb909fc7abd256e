"""Passes an engine-specific argument to the engine, or warns of it, or refuses it."""

import difflib
import logging
from collections.abc import Collection, Iterable
from typing import Any

from ..errors import LoadError
from .engines import ENGINE_TABLE
from .options import ANTONYMS, SYNONYMS
from .schema import ModelConfig, Options, Rope, Settings

log = logging.getLogger(__name__)

NEAR = 0.8
"""The similarity at which one name counts as a misspelling of another: four letters in five."""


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
            log.warning("ignoring the unknown option %r%s", key, _hint(config, key, accepted))
        else:
            raise LoadError(
                f"{key!r} is not an argument of the {config.engine} engine"
                f"{_hint(config, key, accepted) or '; remove it'}"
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


def _letters(name: str) -> str:
    return name.lower().replace("_", "").replace("-", "")


def _hint(config: ModelConfig, key: str, accepted: Iterable[str]) -> str:
    ours = (Settings, Rope, Options, type(config.limits))
    fields = [name for struct in ours for name in struct.__struct_fields__]
    return did_you_mean(key, [*accepted, *fields, *SYNONYMS, *ANTONYMS])
