"""`enginebay chat` in a pseudo-terminal, against the scripted engine."""

import contextlib
import os
import pty
import re
import select
import signal
import subprocess

import pytest

from tests.checkpoints import SMOLLM, fetch
from tests.harness import RUN_SH, run_server, script, wait_until

UP = "\x1b[A"
CTRL_C, CTRL_D = "\x03", "\x04"


class Terminal:
    def __init__(self, descriptor, process):
        self._descriptor, self.process, self._screen = descriptor, process, ""

    def type(self, keys):
        self.expect(r"\x1b\[\?2004h")  # The line editor is ready once it asks for marked pastes.
        os.write(self._descriptor, keys.encode())

    def expect(self, pattern):
        def find():
            while select.select([self._descriptor], [], [], 0)[0]:
                self._screen += os.read(self._descriptor, 4096).decode(errors="replace")
            return re.search(pattern, self._screen)

        match = wait_until(find)
        self._screen = self._screen[match.end() :]
        return match

    def send(self, keys):
        """The length of the prompt that the message made."""
        self.type(keys + "\r")
        return int(self.expect(r"\[(\d+) prompt tokens")[1])


@contextlib.contextmanager
def chatting(server, state):
    ours, theirs = pty.openpty()
    env = os.environ | {"TERM": "xterm", "XDG_STATE_HOME": str(state), "PROMPT_TOOLKIT_NO_CPR": "1"}
    command = [RUN_SH, "chat", "--addr", server.address]
    with subprocess.Popen(command, stdin=theirs, stdout=theirs, stderr=theirs, env=env) as process:
        try:
            yield Terminal(ours, process)
        finally:
            process.kill()
            os.close(ours)
            os.close(theirs)


@pytest.fixture(scope="module")
def server():
    with run_server("--model", fetch(SMOLLM, weights=False)) as server:
        yield server


@pytest.mark.long
def test_commands_paste_interruption_and_history(server, tmp_path):
    (tmp_path / "a cat.png").write_bytes(b"meow")
    with chatting(server, tmp_path) as terminal:
        first = terminal.send("Hello")
        assert terminal.send(UP) > first
        terminal.type("/clear\r")
        assert terminal.send("\x1b[200~Hello\nHello\x1b[201~") == first + 2

        terminal.type(script("Once upon", fault="hang").replace("Once", "\\u004fnce") + "\r")
        terminal.expect("Once")
        terminal.process.send_signal(signal.SIGINT)
        terminal.expect(r"\[stopped\]")
        terminal.type("half a thought" + CTRL_C)

        terminal.type("/system Hi\r")
        terminal.type("/clear\r")
        terminal.type(f"/image '{tmp_path}/a cat.png'\r")
        terminal.type("What is this?\r")
        terminal.expect("refused: .*image input")
        terminal.type("/claer\r")
        terminal.expect("did you mean '/clear'")
        # The refused image is gone, and the system message replaces the template's longer one.
        assert terminal.send("Hello") < first
        terminal.type(CTRL_D)
        assert terminal.process.wait(10) == 0

    with chatting(server, tmp_path) as terminal:
        assert terminal.send(UP) == first
