"""Imposes the engine arguments that correct answers depend on, over the user's own."""

import logging
from collections.abc import Mapping
from typing import Any

log = logging.getLogger(__name__)


def impose(values: dict[str, Any], required: Mapping[str, Any], prefix: str = "") -> None:
    """Write `required` over `values`, nested mappings key by key, and warn of each conflict."""
    for name, value in required.items():
        if isinstance(value, dict):
            values[name] = dict(values.get(name, {}))
            impose(values[name], value, f"{name}.")
            continue
        if values.get(name, value) not in (value, "auto"):
            log.warning("ignoring %s%s=%r: Enginebay needs %r", prefix, name, values[name], value)
        values[name] = value
