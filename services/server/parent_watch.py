"""Notices that the process which spawned us is gone. LocalAI leaves that to its backends."""

import asyncio
import logging
import os
import re

log = logging.getLogger(__name__)

SWITCH_VARIABLE = "LOCALAI_BACKEND_PARENT_WATCH"
INTERVAL_VARIABLE = "LOCALAI_BACKEND_PARENT_WATCH_INTERVAL"
DEFAULT_INTERVAL = 2.0
SECONDS_PER_UNIT = {"ms": 0.001, "s": 1.0, "m": 60.0, "h": 3600.0, "": 1.0}
DURATION_TERM = re.compile(r"(\d*\.?\d+)(ms|s|m|h|$)")


def read_interval(text: str) -> float:
    """A duration as Go writes it ("500ms", "1m30s"), or bare seconds."""
    text = text.strip().lower()
    seconds = sum(float(n) * SECONDS_PER_UNIT[unit] for n, unit in DURATION_TERM.findall(text))
    if seconds > 0 and not DURATION_TERM.sub("", text):
        return seconds
    if text:
        log.warning("%s=%r is not a duration such as 500ms or 2s", INTERVAL_VARIABLE, text)
    return DEFAULT_INTERVAL


async def wait_for_parent_exit(parent: int, *, by_default: bool) -> None:
    """Never returns if the watch is off, or if we began as a child of init.

    The variable overrides `by_default`, which is true for a backend that waits for LoadModel. A
    server that was started with a model is somebody's daemon, and outlives their shell.
    """
    switch = os.environ.get(SWITCH_VARIABLE, "").strip().lower()
    is_on = switch not in ("false", "0", "no", "off") if switch else by_default
    if not is_on or parent <= 1:
        await asyncio.Event().wait()
    interval = read_interval(os.environ.get(INTERVAL_VARIABLE, ""))
    while os.getppid() == parent:
        await asyncio.sleep(interval)
    log.warning("the parent process is gone; set %s=off to outlive it", SWITCH_VARIABLE)
