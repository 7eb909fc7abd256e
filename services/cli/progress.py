"""Shows a spawned backend's log while it loads, and keeps it out of the conversation after that."""

import json
import os
import threading
from typing import Any, Self

from rich.console import Console

from ...common.logs import CONTROL_CHARACTERS, FORMAT_VARIABLE

END_SECONDS = 1.0
"""How long to wait for the load's last line, which a log level above info leaves out."""


class LoadProgress:
    def __init__(self) -> None:
        self._console = Console(stderr=True, markup=False, highlight=False, soft_wrap=True)
        self._has_ended = threading.Event()
        self._held: list[str] = []
        reading, self._writing = os.pipe()
        self.popen_args: dict[str, Any] = {
            "stderr": self._writing,
            "env": os.environ | {FORMAT_VARIABLE: "json"},
        }
        self._reader = threading.Thread(target=self._read, args=[reading], daemon=True)

    def __enter__(self) -> Self:
        self._reader.start()
        return self

    def __exit__(self, *_: object) -> None:
        """Show the warnings and errors that came during the conversation."""
        os.close(self._writing)
        self._reader.join(END_SECONDS)
        for message in self._held:
            self._console.print(message, style="yellow")

    def wait_for_end(self) -> None:
        """Call it once the model has loaded."""
        self._has_ended.wait(END_SECONDS)
        self._has_ended.set()
        self._console.print()

    def _read(self, descriptor: int) -> None:
        with open(descriptor, errors="replace") as lines:
            for line in lines:
                try:
                    entry = dict(json.loads(line))
                except (ValueError, TypeError):  # From run.sh, or from an engine's own logger.
                    entry = {"message": line.rstrip()}
                message = str(entry.get("message")).translate(CONTROL_CHARACTERS)
                if self._has_ended.is_set():
                    self._held += [message] if entry.get("level") in ("warning", "error") else []
                elif "seconds" in entry:
                    self._console.print(f"{message} in {entry['seconds']} s", style="dim")
                    self._has_ended.set()
                else:
                    self._console.print(message, style="dim")
