"""Reserves what a request will cost before the work is done, and plans it within that."""

import asyncio
from collections.abc import AsyncGenerator
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass

from ..budget import MemoryBudget, Reservation
from ..config.schema import ModelConfig
from ..constraints.sandbox import GrammarSandbox
from ..lanes import HEAVY_MEDIA, run_to_its_end
from ..limits import MIB
from ..media.decode import estimate_cost
from .planning import Draft, Plan, Planner
from .request import Request

# Decoded media exist in the front process and in the engine's. Until a sequence's first token, the
# engine may also hold them for that sequence as floats, at four times the size.
MEDIA_COPIES = 2
FLOAT_COPIES = 4
# Some processors scale even a small image up to this, which matters once there are many copies.
UPSCALED_BYTES = 3 * 2048 * 2048
# An ordinary grammar takes less than this for a sequence, and `max_requests` bounds those.
FREE_GRAMMAR_BYTES = 8 * MIB


@dataclass(slots=True)
class Admitted:
    plans: list[Plan]
    width: int
    """How many of the sequences may be in the engine at once."""
    media: Reservation | None = None
    media_bytes: int = 0

    def note_all_started(self) -> None:
        if self.media:
            self.media.shrink(MEDIA_COPIES * self.media_bytes)


class Admission:
    def __init__(
        self, config: ModelConfig, planner: Planner, grammars: GrammarSandbox, budget: MemoryBudget
    ) -> None:
        self._limits = config.limits
        self._planner = planner
        self._grammars = grammars
        self._budget = budget
        # Engines serve sequences in their order of arrival, so one request must leave some room.
        batch = config.settings.max_num_seqs
        half = batch // 2 if batch else self._limits.max_parallel_choices
        self.max_width = max(1, min(self._limits.max_parallel_choices, half))

    @asynccontextmanager
    async def admit(self, request: Request) -> AsyncGenerator[Admitted]:
        """The request's plans. What was reserved for them is held until the block ends."""
        admitted = Admitted([], min(request.n, self.max_width))
        async with AsyncExitStack() as held:
            if request.media:
                draft = await self._draft_with_media(request, admitted, held)
            else:
                draft = await asyncio.to_thread(self._planner.plan, request)
            admitted.plans = draft.plans
            if draft.turn:
                grammar = await self._grammars.compile(draft.turn)
                answer = draft.answer_turn and await self._grammars.compile(draft.answer_turn)
                admitted.plans = draft.constrain(grammar, answer)
                # Every engine builds a matcher for each sequence.
                if (excess := grammar.num_bytes - FREE_GRAMMAR_BYTES) > 0:
                    share = self._budget.grammars
                    admitted.width = _narrow(admitted.width, share.largest, grammar.num_bytes)
                    await held.enter_async_context(share.reserve(admitted.width * excess))
            yield admitted

    async def _draft_with_media(
        self, request: Request, admitted: Admitted, held: AsyncExitStack
    ) -> Draft:
        share = self._budget.media
        cost = await asyncio.to_thread(estimate_cost, request.media, self._limits)

        def sequence_bytes(decoded: int) -> int:
            return FLOAT_COPIES * max(decoded, UPSCALED_BYTES if request.n > 1 else 0)

        def engine_bytes(decoded: int, width: int) -> int:
            return MEDIA_COPIES * decoded + width * sequence_bytes(decoded)

        peak = max(cost.decoded + cost.decoding, engine_bytes(cost.decoded, admitted.width))
        admitted.media = await held.enter_async_context(share.reserve(peak))
        lane = None if admitted.media.is_small else HEAVY_MEDIA
        draft = await run_to_its_end(self._planner.plan, request, lane=lane)
        size = admitted.media_bytes = sum(len(m.data.data) for m in draft.plans[0].request.media)
        room = admitted.media.num_bytes - MEDIA_COPIES * size
        admitted.width = _narrow(admitted.width, room, sequence_bytes(size))
        admitted.media.shrink(engine_bytes(size, admitted.width))
        return draft


def _narrow(width: int, room: int, bytes_for_each: int) -> int:
    return max(1, min(width, room // max(bytes_for_each, 1)))
