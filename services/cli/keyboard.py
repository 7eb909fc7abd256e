"""Reads what the user types in `enginebay chat`."""

import sys

from platformdirs import user_state_path
from prompt_toolkit import PromptSession
from prompt_toolkit.history import FileHistory, History, InMemoryHistory
from prompt_toolkit.key_binding import KeyBindings

from .conversation import Conversation


class Keyboard:
    """At a terminal, a line editor with history, in which a pasted text stays one message.

    From a pipe, each line is a message, and is shown as if it had been typed.
    """

    def __init__(self, conversation: Conversation, *, saves_history: bool) -> None:
        self._conversation = conversation
        self.is_terminal = sys.stdin.isatty()
        self._session: PromptSession[str] | None = None
        if self.is_terminal:
            keys = KeyBindings()
            keys.add("escape", "enter")(lambda event: event.current_buffer.insert_text("\n"))
            history = _open_history() if saves_history else InMemoryHistory()
            self._session = PromptSession(history=history, key_bindings=keys)

    def ask(self, speaker: str) -> str:
        if self._session:
            return self._session.prompt(f"{speaker}> ")
        line = input()
        self._conversation.show(speaker, line)
        self._conversation.end_line()
        return line


def _open_history() -> History:
    path = user_state_path("enginebay") / "chat_history"
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.open("a").close()
        path.chmod(0o600)
    except OSError as error:
        sys.stderr.write(f"The history will last only for this chat: {error}\n")
        return InMemoryHistory()
    return FileHistory(path)
