"""The step thread, and the two queues that join it to the event loop."""

import asyncio
import logging
import threading
from collections.abc import AsyncGenerator, Callable
from queue import SimpleQueue

from ....common.engine import Step
from ....common.errors import EnginebayError, EngineDead
from ..batch.media import MediaEncoder, MediaItem
from ..batch.sequence import Sequence
from .apart import Encodings
from .stepper import Result, Stepper

log = logging.getLogger(__name__)

Command = tuple[Callable[[Sequence], None], Sequence]


class StepThread:
    """Only this thread touches the scheduler and the model. When idle, it sleeps on its inbox."""

    def __init__(self, stepper: Stepper, media: MediaEncoder | None) -> None:
        self.stepper = stepper
        self._encodings = Encodings(media) if media else None
        self._loop = asyncio.get_running_loop()
        self.death: asyncio.Future[str] = self._loop.create_future()
        self._inbox: SimpleQueue[Command | None] = SimpleQueue()
        self._mailboxes: dict[Sequence, asyncio.Queue[Step | EnginebayError | list[MediaItem]]] = {}
        self._thread = threading.Thread(target=self._run, name="step", daemon=True)
        self._thread.start()

    async def stream(self, sequence: Sequence) -> AsyncGenerator[Step, None]:
        if self.death.done():
            raise EngineDead(self.death.result())
        scheduler = self.stepper.scheduler
        mailbox = self._mailboxes[sequence] = asyncio.Queue()
        self._inbox.put((scheduler.add, sequence))
        is_finished = False
        try:
            while not is_finished:
                step = await mailbox.get()
                if isinstance(step, EnginebayError):
                    raise step
                if isinstance(step, list):
                    await self._encode(step, sequence.adapter)
                    self._inbox.put((scheduler.add, sequence))
                    continue
                is_finished = step.finish_reason is not None
                yield step
        finally:
            del self._mailboxes[sequence]
            if not is_finished:
                self._inbox.put((scheduler.remove, sequence))

    async def stop(self) -> None:
        self._inbox.put(None)
        await asyncio.to_thread(self._thread.join)

    async def _encode(self, items: list[MediaItem], adapter: str | None) -> None:
        assert self._encodings
        try:
            for item in items:
                await self._encodings.fill(item, adapter)
        except Exception as error:  # The edge between a tower's code and the request.
            raise self.stepper.explain(error) from None

    def _run(self) -> None:
        cause = "the engine was closed"
        try:
            with self.stepper.runner.running():
                while self._take_commands():
                    self._loop.call_soon_threadsafe(self._deliver, self.stepper.step())
        except BaseException as error:  # A panic in a Rust extension is no Exception.
            log.exception("the step thread died")
            cause = f"the embedded engine's step thread died: {type(error).__name__}: {error}"
        if not self._loop.is_closed():
            self._loop.call_soon_threadsafe(self._die, cause)

    def _take_commands(self) -> bool:
        """Apply what the loop asked for, until there is work to do. False means stop."""
        while not (self._inbox.empty() and self.stepper.scheduler.has_work):
            if (command := self._inbox.get()) is None:
                return False
            command[0](command[1])
        return True

    def _deliver(self, results: list[Result]) -> None:
        for sequence, result in results:
            if mailbox := self._mailboxes.get(sequence):
                mailbox.put_nowait(result)

    def _die(self, cause: str) -> None:
        self.death.set_result(cause)
        for mailbox in self._mailboxes.values():
            mailbox.put_nowait(EngineDead(cause))
