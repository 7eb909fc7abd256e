"""Compiles grammars and validates output in the worker, where a crash costs only one request."""

import asyncio
import contextlib
import os
import pickle
import signal
import socket
import subprocess
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from cachetools import LRUCache

from ..errors import EnginebayError, EngineError, Interrupted, InvalidRequest
from ..limits import MIB, Limits
from .checks import Check
from .compiler import CompiledGrammar
from .turn_request import TurnRequest

Job = TurnRequest | list[Check]

PID_BYTES = 8
CACHE_ENTRIES = 1024
CACHE_BYTES = 32 * MIB


@dataclass(frozen=True, slots=True)
class Allowance:
    seconds: int
    """Of processor time, so that a busy machine refuses no more than an idle one."""
    num_bytes: int


@dataclass(frozen=True, slots=True)
class _Lane:
    allowance: Allowance
    places: asyncio.Semaphore


@dataclass(slots=True)
class _Compilation:
    """Requests that ask for one grammar at the same time share its compilation."""

    lock: asyncio.Lock = field(default_factory=asyncio.Lock)
    num_requests: int = 0


@dataclass(frozen=True, slots=True)
class _Outcome:
    result: CompiledGrammar | str
    """A text is the message of a refusal."""
    size: int


class GrammarSandbox:
    """One for each model. The worker starts with the first grammar.

    A job first runs with a small allowance, which nearly all fit. One that does not runs again with
    the whole allowance, alone, so heavy grammars wait for each other and hold up no light ones.
    """

    def __init__(
        self, tokenizer_json: Callable[[], str], eos_token_ids: Sequence[int], limits: Limits
    ) -> None:
        self._start_worker = lambda: _Worker(tokenizer_json(), eos_token_ids)
        self._worker: _Worker | None = None
        self._starting = asyncio.Lock()
        self._is_closed = False
        whole = Allowance(limits.max_grammar_seconds, limits.max_grammar_memory_bytes)
        small = Allowance(1, min(64 * MIB, whole.num_bytes))
        self._lanes = _Lane(small, asyncio.Semaphore(2)), _Lane(whole, asyncio.Semaphore(1))
        self._compilations: dict[TurnRequest, _Compilation] = {}
        self._cache = LRUCache[TurnRequest, _Outcome](CACHE_BYTES, lambda outcome: outcome.size)

    async def compile(self, request: TurnRequest) -> CompiledGrammar:
        compilation = self._compilations.setdefault(request, _Compilation())
        compilation.num_requests += 1
        try:
            async with compilation.lock:
                outcome = self._cache.get(request) or await self._compile_into_cache(request)
        finally:
            compilation.num_requests -= 1
            if not compilation.num_requests:
                del self._compilations[request]
        if isinstance(outcome.result, str):
            raise InvalidRequest(outcome.result)
        return outcome.result

    async def check(self, checks: list[Check]) -> None:
        await self._run(checks, "validating the output against its schema")

    async def close(self) -> None:
        self._is_closed = True
        async with self._starting:
            if self._worker:
                await self._worker.kill()

    async def _compile_into_cache(self, request: TurnRequest) -> _Outcome:
        try:
            result = await self._run(request, "compiling the grammar")
        except InvalidRequest as error:
            result = str(error)
        # The schemas to validate against are no larger than the request's own.
        size = 2 * request.size + len(result if isinstance(result, str) else result.lark)
        least = CACHE_BYTES // CACHE_ENTRIES
        outcome = self._cache[request] = _Outcome(result, min(max(size, least), CACHE_BYTES))
        return outcome

    async def _run(self, job: Job, activity: str) -> Any:
        for lane in self._lanes:
            async with lane.places:
                answer = await self._run_once(pickle.dumps((job, lane.allowance)))
            if answer:
                if isinstance(result := pickle.loads(answer), EnginebayError):
                    raise result
                return result
        self._check_is_open()
        whole = self._lanes[-1].allowance
        raise InvalidRequest(
            f"{activity} takes over {whole.seconds} s (max_grammar_seconds), over "
            f"{whole.num_bytes // MIB} MiB (max_grammar_memory_bytes) or more stack than there is; "
            "make it smaller or flatter"
        )

    async def _run_once(self, job: bytes) -> bytes:
        for _ in range(2):  # A worker that has been killed shows it only when it is used.
            # Shielded, since a cancelled request must not abandon a worker that is half started.
            await asyncio.shield(self._ensure_worker())
            self._check_is_open()
            if self._worker and (answer := await self._worker.run(job)) is not None:
                return answer
        self._check_is_open()
        raise EngineError("the grammar worker does not start; see the server's log")

    async def _ensure_worker(self) -> None:
        async with self._starting:
            if not self._is_closed and (self._worker is None or self._worker.is_dead):
                if self._worker:
                    await self._worker.kill()
                self._worker = await asyncio.to_thread(self._start_worker)

    def _check_is_open(self) -> None:
        if self._is_closed:
            raise Interrupted("the model was unloaded before this request finished")


class _Worker:
    """The front process's handle on `worker.py`."""

    def __init__(self, tokenizer_json: str, eos_token_ids: Sequence[int]) -> None:
        """It blocks until the worker has read the tokenizer."""
        self.is_dead = False
        self._control, theirs = socket.socketpair()
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", f"{__package__}.worker", str(theirs.fileno())],
                stdin=subprocess.PIPE,
                stdout=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                process_group=0,
                env=os.environ | {"TOKENIZERS_PARALLELISM": "false"},  # Threads do not fork.
            )
        assert self._process.stdin
        with contextlib.suppress(BrokenPipeError), self._process.stdin as pipe:
            pickle.dump((tokenizer_json, list(eos_token_ids)), pipe)

    async def run(self, job: bytes) -> bytes | None:
        """The pickled answer; empty if the fork died, and None if the worker is dead.

        Cancelling this kills the fork.
        """
        ours, theirs = socket.socketpair()
        with theirs, contextlib.suppress(OSError):  # A dead worker shows below, as no answer.
            socket.send_fds(self._control, [b"."], [theirs.fileno()])
        reader, writer = await asyncio.open_unix_connection(sock=ours)
        pid = 0
        try:
            # The fork gets its job only once we know whom to kill.
            pid = int.from_bytes(await reader.readexactly(PID_BYTES))
            writer.write(job)
            return await reader.read()
        except (asyncio.IncompleteReadError, ConnectionError):
            self.is_dead |= not pid
            return b"" if pid else None
        except asyncio.CancelledError:
            if pid and not reader.at_eof():
                with contextlib.suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGKILL)
            raise
        finally:
            writer.transport.abort()

    async def kill(self) -> None:
        self._control.close()
        if self._process.returncode is None:  # Until it is reaped, its id cannot be another's.
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(self._process.pid, signal.SIGKILL)
        await asyncio.to_thread(self._process.wait)
