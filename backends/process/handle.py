"""The front process's handle on one engine process, from its spawn to its death."""

import asyncio
import contextlib
import itertools
import socket
import sys
from collections import Counter
from collections.abc import AsyncGenerator, Callable, Generator
from typing import Any, Self

from msgspec.structs import replace

from ...common.config.schema import ModelConfig
from ...common.engine import Engine, EngineInfo, GenerateRequest, PoolRequest, Step
from ...common.engine.reports import Usage
from ...common.engine.tensor import Tensor
from ...common.engine.vision import EncodeRequest, ImageEmbedding, RemoteWrite
from ...common.errors import EnginebayError, EngineDead, Interrupted, LoadError, NotServed
from .group import ProcessGroup
from .link import (
    Abort,
    Answered,
    CloseGroup,
    Died,
    Failed,
    Link,
    Load,
    Loaded,
    OpenGroup,
    Query,
    Reported,
    Start,
    StartSibling,
    Stepped,
    ToFront,
)
from .mirror import CacheMirror

WATCH_INTERVAL = 0.5


class Mailbox:
    """What the engine sent for one request and its reader has not taken yet."""

    __slots__ = ("_error", "_items", "_waiter")

    def __init__(self) -> None:
        self._items: list[Any] = []
        self._error: EnginebayError | None = None
        self._waiter: asyncio.Future[None] | None = None

    def put(self, item: Any) -> None:
        self._items.append(item)
        self._wake()

    def fail(self, error: EnginebayError) -> None:
        self._error = error
        self._wake()

    async def take_all(self) -> list[Any]:
        while not self._items:
            if self._error:
                raise self._error
            self._waiter = asyncio.get_running_loop().create_future()
            await self._waiter
        items, self._items = self._items, []
        return items

    def _wake(self) -> None:
        if self._waiter and not self._waiter.done():
            self._waiter.set_result(None)


def merge_steps(steps: list[Step]) -> Step:
    """One step for several, so that a slow reader gets fewer, larger messages."""
    return Step(
        token_ids=[token_id for step in steps for token_id in step.token_ids],
        logprobs=[entry for step in steps for entry in step.logprobs or ()] or None,
        prompt=next((step.prompt for step in steps if step.prompt), None),
        finish_reason=steps[-1].finish_reason,
        kv_transfer_params=steps[-1].kv_transfer_params,
    )


class EngineProcess(Engine):
    def __init__(self, group: ProcessGroup, stall_timeout: float) -> None:
        loop = asyncio.get_running_loop()
        self.before_delivery: Callable[[], None] = lambda: None
        """Called before answers or a death reach the open requests, which it may fail instead."""
        self.cache = CacheMirror()
        self._usage: Usage | None = None
        self._group = group
        self._ids = itertools.count()
        self._mailboxes: dict[int, Mailbox] = {}
        self._siblings = Counter[int]()
        """How many sequences of each group are open."""
        self._info: asyncio.Future[EngineInfo] = loop.create_future()
        self._load_error: type[LoadError] = LoadError
        self._cause_of_death: asyncio.Future[str] = loop.create_future()
        self._end: EnginebayError | None = None
        self._killing: asyncio.Task[None] | None = None
        self._silent_seconds = 0.0
        self._disconnected = asyncio.Event()
        self._link = Link(ToFront, self._on_batch, self._disconnected.set)
        self._watchdog = asyncio.create_task(self._watch(stall_timeout))

    @classmethod
    async def start(cls, config: ModelConfig) -> Self:
        """Spawn the child and load the model. Failing or being cancelled leaves nothing behind."""
        ours, theirs = socket.socketpair()
        with theirs:
            # -P keeps the working directory, which may hold anything, off the import path.
            argv = [sys.executable, "-P", "-m", f"{__package__}.child", str(theirs.fileno())]
            group = ProcessGroup(argv, pass_fds=[theirs.fileno()])
        engine = cls(group, config.options.stall_timeout)
        try:
            await engine._load(ours, replace(config, scratch_dir=group.scratch_dir))
        except BaseException:
            await engine.close()
            raise
        return engine

    async def generate(self, request: GenerateRequest) -> AsyncGenerator[Step, None]:
        with self._submit(request) as mailbox:
            while True:
                steps = await mailbox.take_all()
                step = steps[0] if len(steps) == 1 else merge_steps(steps)
                yield step
                if step.finish_reason:
                    return

    async def pool(self, request: PoolRequest) -> Tensor:
        return await self._ask(request)

    async def encode_images(self, request: EncodeRequest) -> list[ImageEmbedding]:
        return await self._ask(request)

    async def write_remote(self, request: RemoteWrite) -> None:
        await self._ask(request)

    def usage(self) -> Usage | None:
        return self._usage

    @property
    def is_dead(self) -> bool:
        return self._cause_of_death.done()

    async def wait_dead(self) -> str:
        return await asyncio.shield(self._cause_of_death)

    async def close(self) -> None:
        self._watchdog.cancel()
        self.fail_all(Interrupted("the model was unloaded before this request finished"))
        self._killing = self._killing or asyncio.create_task(self._group.kill())
        await asyncio.shield(self._killing)

    async def _load(self, connection: socket.socket, config: ModelConfig) -> None:
        loop = asyncio.get_running_loop()
        await loop.create_unix_connection(lambda: self._link, sock=connection)
        self._link.send(Load(config))
        await asyncio.wait([self._info, self._cause_of_death], return_when=asyncio.FIRST_COMPLETED)
        if self._cause_of_death.done():
            raise self._load_error(self._cause_of_death.result())
        self.info = self._info.result()

    async def _ask(self, query: Query) -> Any:
        with self._submit(query) as mailbox:
            (answer,) = await mailbox.take_all()
            return answer

    @contextlib.contextmanager
    def _submit(self, request: GenerateRequest | Query) -> Generator[Mailbox]:
        if self._end:
            raise type(self._end)(str(self._end))
        id = next(self._ids)
        group = request.group if isinstance(request, GenerateRequest) else 0
        if group and isinstance(request, GenerateRequest):
            if not self._siblings[group]:
                self._link.send(OpenGroup(request))
            self._siblings[group] += 1
            self._link.send(StartSibling(id, group, request.sampling.seed))
        else:
            self._link.send(Start(id, request))
        mailbox = self._mailboxes[id] = Mailbox()
        try:
            yield mailbox
        finally:
            if self._mailboxes.pop(id, None):
                self._link.send(Abort(id))
            if group:
                self._siblings[group] -= 1
                if not self._siblings[group]:
                    del self._siblings[group]
                    self._link.send(CloseGroup(group))

    def _on_batch(self, messages: list[ToFront]) -> None:
        self.before_delivery()
        for message in messages:
            self._on_message(message)

    def _on_message(self, message: ToFront) -> None:
        # A mailbox leaves the table with its last item, so the table is what the engine owes us.
        mailboxes = self._mailboxes
        if isinstance(message, Stepped):
            self._silent_seconds = 0.0
            find = mailboxes.pop if message.step.finish_reason else mailboxes.get
            if mailbox := find(message.id, None):
                mailbox.put(message.step)
        elif isinstance(message, Answered):
            self._silent_seconds = 0.0
            if mailbox := mailboxes.pop(message.id, None):
                mailbox.put(message.answer)
        elif isinstance(message, Failed):
            if mailbox := mailboxes.pop(message.id, None):
                mailbox.fail(message.to_error())
        elif isinstance(message, Reported) and self._end is None:
            self._usage = message.usage
            self.cache.apply(message.cache_events)
        elif isinstance(message, Loaded):
            self._info.set_result(message.info)
        elif isinstance(message, Died):
            self._load_error = NotServed if message.is_not_served else LoadError
            self._declare_dead(message.cause)

    async def _watch(self, stall_timeout: float) -> None:
        # The exit status is polled too, since a forked worker can keep a dead child's socket open.
        while not (self._disconnected.is_set() or self._group.has_exited()):
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._disconnected.wait(), WATCH_INTERVAL)
            # Silence adds up across requests, so impatient clients cannot hide a hung engine.
            self._silent_seconds += WATCH_INTERVAL if self._mailboxes else 0.0
            if self._silent_seconds > stall_timeout:
                self._declare_dead(
                    f"the engine made no progress for {stall_timeout:g} s; "
                    "if it is merely slow, raise stall_timeout"
                )
                return
        cause = await self._group.describe_exit()
        self.before_delivery()
        self._declare_dead(cause)

    def _declare_dead(self, cause: str) -> None:
        if self._end is None:
            self.fail_all(EngineDead(f"the engine died: {cause}"))
            self._cause_of_death.set_result(cause)

    def fail_all(self, error: EnginebayError) -> None:
        self._end = self._end or error
        self.cache.close()
        while self._mailboxes:
            self._mailboxes.popitem()[1].fail(type(error)(str(error)))
