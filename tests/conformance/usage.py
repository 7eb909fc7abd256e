"""What a server's processes use."""

import contextlib
import time

import psutil

from tests.harness import wait_until


def cpu_seconds(server):
    total = 0.0
    for process in (psutil.Process(server.process.pid), *server.descendants()):
        with contextlib.suppress(psutil.NoSuchProcess):
            total += sum(process.cpu_times()[:2])
    return total


def wait_until_idle(server):
    """Until the processes use under a tenth of a core over one second."""

    def is_idle():
        before = cpu_seconds(server)
        time.sleep(1)
        return cpu_seconds(server) - before < 0.1

    wait_until(is_idle, timeout=20)
