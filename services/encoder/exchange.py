"""Matches a request's embeddings with the prefill ranks that want them.

Either may arrive first, and no call waits for the other side. The call that comes second does the
sending, so a failure to send can always be reported to a caller.
"""

import asyncio
import logging
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from ...common.config.destinations import Destination
from ...common.config.schema import ModelConfig
from ...common.errors import EnginebayError, InvalidRequest, Overloaded
from .frames import Frames, Part, error_frames
from .push import Pusher

log = logging.getLogger(__name__)

Messages = list[tuple[Destination, Frames]]


class Expired(EnginebayError):
    grpc_status = "NOT_FOUND"
    http_status = 504


@dataclass(slots=True)
class Meeting:
    results: dict[Part, Frames] = field(default_factory=dict)
    receivers: Counter[Destination] = field(default_factory=Counter)
    """How often each rank has registered: once for each part that its prefill sends here."""
    num_receivers: int | None = None
    num_encoding: int = 0
    timer: asyncio.TimerHandle | None = None

    @property
    def is_over(self) -> bool:
        if self.num_encoding or not self.results or len(self.receivers) != self.num_receivers:
            return False
        num_parts = next(iter(self.results)).num_parts
        return len(self.results) >= min(num_parts, max(self.receivers.values()))

    @property
    def num_bytes(self) -> int:
        return sum(len(frame) for frames in self.results.values() for frame in frames)


class Exchange:
    """The open requests. Each method returns the messages that are now ready to be sent."""

    def __init__(self, config: ModelConfig, pusher: Pusher) -> None:
        self._options = config.options
        self._max_requests = config.limits.max_requests
        self._pusher = pusher
        self._meetings: dict[str, Meeting] = {}
        self._num_bytes = 0

    @contextmanager
    def encoding(self, req_id: str) -> Iterator[None]:
        """Keep the request from expiring while it is encoded. Call `offer` inside this block."""
        meeting = self._open(req_id)
        meeting.num_encoding += 1
        try:
            yield
        finally:
            meeting.num_encoding -= 1
            self._settle(req_id)

    def offer(self, part: Part, frames: Frames) -> Messages:
        meeting = self._meetings[part.req_id]
        limit = self._options.encoder_unclaimed_bytes
        is_claimed = len(meeting.receivers) == meeting.num_receivers
        if frames[1:] and not is_claimed and self._num_bytes + len(frames[1]) > limit:
            raise Overloaded(
                f"embeddings that wait for their prefill server would pass {limit} bytes; "
                "try again later, or raise encoder_unclaimed_bytes"
            )
        self._num_bytes -= meeting.num_bytes
        meeting.results[part] = frames
        self._num_bytes += meeting.num_bytes
        return [(receiver, frames) for receiver in meeting.receivers]

    def register(self, req_id: str, receiver: Destination, num_receivers: int) -> Messages:
        meeting = self._open(req_id)
        is_new = receiver not in meeting.receivers
        if meeting.num_receivers not in (None, num_receivers) or (
            is_new and len(meeting.receivers) == num_receivers
        ):
            raise InvalidRequest(
                f"this req_id has {len(meeting.receivers)} of {meeting.num_receivers} receivers; "
                "every rank must give the same receive_count, and only that many may register"
            )
        meeting.num_receivers = num_receivers
        meeting.receivers[receiver] += 1
        self._settle(req_id)
        return [(receiver, frames) for frames in meeting.results.values() if is_new]

    def claim(self, req_id: str) -> dict[Part, Frames]:
        """Take a request's results, for a caller that says where they go."""
        meeting = self._meetings.get(req_id)
        if meeting is None or meeting.num_encoding or not meeting.results:
            raise Expired(
                "no embeddings wait under this req_id; call Send once, after Encode has returned "
                f"and within encoder_expiry ({self._options.encoder_expiry:g} s)"
            )
        return self._close(req_id).results

    def _open(self, req_id: str) -> Meeting:
        if req_id not in self._meetings:
            if len(self._meetings) >= self._max_requests:
                raise Overloaded(
                    f"{self._max_requests} requests wait for their images or their receivers; "
                    "try again later, or raise max_requests"
                )
            self._meetings[req_id] = Meeting()
        return self._meetings[req_id]

    def _settle(self, req_id: str) -> None:
        """Forget the request if it is finished, or else restart its expiry timer."""
        meeting = self._meetings[req_id]
        if meeting.timer:
            meeting.timer.cancel()
        if meeting.is_over:
            self._close(req_id)
        else:
            loop = asyncio.get_running_loop()
            meeting.timer = loop.call_later(self._options.encoder_expiry, self._expire, req_id)

    def _close(self, req_id: str) -> Meeting:
        meeting = self._meetings.pop(req_id)
        self._num_bytes -= meeting.num_bytes
        if meeting.timer:
            meeting.timer.cancel()
        return meeting

    def _expire(self, req_id: str) -> None:
        if self._meetings[req_id].num_encoding:
            return
        meeting = self._close(req_id)
        log.warning("an unclaimed request expired", extra={"fields": {"id": req_id}})
        if not meeting.results:
            error = Expired(
                "the encoder has no images for this request: they never came, or their "
                f"embeddings waited longer than encoder_expiry ({self._options.encoder_expiry:g} s)"
            )
            frames = error_frames(Part(req_id), error, self._options)
            self._pusher.push_later((receiver, frames) for receiver in meeting.receivers)
