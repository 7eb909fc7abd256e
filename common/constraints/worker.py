"""The grammar worker: `python -m enginebay.common.constraints.worker SOCKET_FD`.

It builds llguidance's vocabulary once, then forks for each job. A fork inherits the vocabulary and
runs under the kernel's limits on time and memory. All that it allocates ends with it.
"""

import contextlib
import gc
import os
import pickle
import resource
import signal
import socket
import sys
import traceback
from collections.abc import Callable
from dataclasses import replace

import jsonschema_rs  # noqa: F401  # pyright: ignore[reportUnusedImport]  # Or each fork would.
import psutil

from ..allocator import return_freed_memory
from ..errors import EnginebayError
from ..limits import MIB
from .checks import run_checks
from .compiler import CompiledGrammar, GrammarCompiler
from .sandbox import PID_BYTES, Allowance, Job
from .turn_request import TurnRequest

Compile = Callable[[TurnRequest], CompiledGrammar]


def main() -> None:
    control = socket.socket(fileno=int(sys.argv[1]))
    try:
        compile_ = GrammarCompiler(*pickle.load(sys.stdin.buffer)).compile
    except EnginebayError as error:
        compile_ = _raising(error)
    held = _private_bytes()
    return_freed_memory()
    slack = held - _private_bytes()
    gc.freeze()  # A collection in a fork would copy every page that holds an object.
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # The kernel then reaps the forks.
    while descriptors := socket.recv_fds(control, 1, 1)[1]:
        with socket.socket(fileno=descriptors[0]) as connection:
            if os.fork() == 0:
                try:
                    control.close()
                    _serve(connection, compile_, slack)
                finally:
                    os._exit(0)
    os.killpg(0, signal.SIGKILL)  # The front process is gone, so nobody waits for the forks.


def _raising(error: EnginebayError) -> Compile:
    def compile_(request: TurnRequest) -> CompiledGrammar:
        raise error

    return compile_


def _serve(connection: socket.socket, compile_: Compile, slack: int) -> None:
    connection.setblocking(True)
    connection.sendall(os.getpid().to_bytes(PID_BYTES))
    job: Job
    job, allowance = pickle.load(connection.makefile("rb"))
    log = os.fdopen(os.dup(2), "w")
    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)  # Rust's last words may quote the grammar.
    _restrict(allowance, slack)
    try:
        answer = _measured(compile_, job) if isinstance(job, TurnRequest) else run_checks(job)
    except EnginebayError as error:
        answer = error
    except MemoryError:
        return
    except Exception as error:
        traceback.print_tb(error.__traceback__, file=log)
        log.flush()
        answer = EnginebayError(f"internal error: {type(error).__name__}; see the server's log")
    connection.sendall(pickle.dumps(answer))


def _measured(compile_: Compile, request: TurnRequest) -> CompiledGrammar:
    """Freed memory stays with the process, so its growth is close to the peak."""
    before = _private_bytes()
    grammar = compile_(request)
    return replace(grammar, num_bytes=max(_private_bytes() - before, 0))


def _private_bytes() -> int:
    """What is resident, less the libraries' code."""
    memory = psutil.Process().memory_info()
    return memory.rss - getattr(memory, "shared", 0)  # Only Linux tells them apart.


def _restrict(allowance: Allowance, slack: int) -> None:
    """`slack` is free heap, left by building the vocabulary. A fork can fill it without growing."""
    growth = max(allowance.num_bytes - slack, allowance.num_bytes // 4)
    # An engine compiles the grammar again on a thread, whose stack is as large as this limit, or
    # 2 MiB without one. What fits in half of that here cannot overflow there.
    stack = resource.getrlimit(resource.RLIMIT_STACK)[0]
    stack = 2 * MIB if stack == resource.RLIM_INFINITY else min(stack, 8 * MIB)
    for kind, amount in (
        (resource.RLIMIT_CORE, 0),
        (resource.RLIMIT_STACK, stack // 2),
        (resource.RLIMIT_CPU, allowance.seconds),
        (resource.RLIMIT_AS, psutil.Process().memory_info().vms + growth),
    ):
        with contextlib.suppress(ValueError):  # The process already has a lower limit.
            resource.setrlimit(kind, (amount, amount))


if __name__ == "__main__":
    main()
