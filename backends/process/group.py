"""A process group that cannot outlive the process that made it.

It is for children that run long and that are not ours to change: engines and stock backends. A
child that ends by itself needs only `subprocess`.
"""

import asyncio
import contextlib
import os
import shutil
import signal
import subprocess
import sys
import tempfile
from collections.abc import Mapping, Sequence
from multiprocessing import resource_tracker
from pathlib import Path

import psutil

from ..shared.exits import LAST_WORDS, is_alive

GRACE_SECONDS = 1.5

# The group's leader waits on a pipe that only we can write to. The kernel closes it however we
# end, SIGKILL included, and a shell needs no GIL to notice.
GUARD = """
trap '' TERM HUP INT
read -r _
kill -TERM 0
sleep 1
rm -rf -- "$1"
kill -KILL 0
"""


class ProcessGroup:
    """One child and its descendants, with a scratch folder that lives as long as they do."""

    def __init__(
        self,
        argv: Sequence[str],
        *,
        pass_fds: Sequence[int] = (),
        cwd: Path | None = None,
        env: Mapping[str, str] | None = None,
        stderr: int | None = None,
    ) -> None:
        self.scratch_dir = tempfile.mkdtemp(prefix="enginebay-")
        self._guard = subprocess.Popen(
            ["/bin/sh", "-c", GUARD, "enginebay-guard", self.scratch_dir],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            process_group=0,
        )
        try:
            self._child = subprocess.Popen(
                argv,
                stdin=subprocess.DEVNULL,
                stdout=sys.__stderr__,
                stderr=stderr,
                pass_fds=pass_fds,
                cwd=cwd,
                env=env,
                process_group=self._guard.pid,
            )
        except OSError:
            self._guard.kill()
            self._clean_up()
            raise

    def has_exited(self) -> bool:
        return self._child.poll() is not None

    async def describe_exit(self, name: str = "the engine's process") -> str:
        with contextlib.suppress(subprocess.TimeoutExpired):
            await asyncio.to_thread(self._child.wait, 0.5)
        with contextlib.suppress(OSError):
            return Path(self.scratch_dir, LAST_WORDS).read_text()
        code = self._child.returncode
        if code is None:
            return f"{name} closed its connection"
        if code == -signal.SIGKILL:
            return f"{name} was killed (SIGKILL), often a sign that memory ran out"
        if code < 0:
            return f"{name} crashed ({signal.strsignal(-code)})"
        return f"{name} exited with status {code}"

    async def kill(self) -> None:
        """Return once every member is gone, and so its memory is back with the system."""
        members = self._members()
        self._signal(signal.SIGTERM)
        await _wait_until_gone(members)
        self._signal(signal.SIGKILL)
        for member in members:  # One of them may have left the group.
            with contextlib.suppress(psutil.Error):
                if resource_tracker.__name__ not in " ".join(member.cmdline()):
                    member.kill()
        await _wait_until_gone(members)
        self._child.poll()
        self._clean_up()

    def _clean_up(self) -> None:
        self._guard.communicate()
        shutil.rmtree(self.scratch_dir, ignore_errors=True)

    def _members(self) -> list[psutil.Process]:
        """The child's descendants, and the ranks that its exit has orphaned."""
        members = set()
        for pid in psutil.pids():
            with contextlib.suppress(OSError, psutil.Error):
                if os.getpgid(pid) == self._guard.pid != pid:
                    member = psutil.Process(pid)
                    members |= {member, *member.children(recursive=True)}
        return list(members)

    def _signal(self, number: signal.Signals) -> None:
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(self._guard.pid, number)


async def _wait_until_gone(processes: Sequence[psutil.Process]) -> None:
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(GRACE_SECONDS):
            while any(map(is_alive, processes)):
                await asyncio.sleep(0.02)
