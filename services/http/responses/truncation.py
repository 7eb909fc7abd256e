"""`truncation: auto`: a conversation that overflows the context loses its oldest messages."""

import asyncio
import bisect
from collections.abc import AsyncGenerator
from contextlib import aclosing
from dataclasses import replace
from typing import TYPE_CHECKING

from ....common.chat.messages import Chat, MediaSlot
from ....common.chat.reshape import INSTRUCTION_ROLES
from ....common.errors import PromptTooLong
from ....common.pipeline.request import Output, Request

if TYPE_CHECKING:
    from ....common.pipeline.model import Model


async def generate_truncated(model: "Model", request: Request) -> AsyncGenerator[Output, None]:
    request = await truncate(model, request)
    while True:
        try:
            async with aclosing(model.generate(request)) as outputs:
                async for output in outputs:
                    yield output
            return
        except PromptTooLong:
            # Only the engine knows the length of media. It refuses before it has any output.
            shorter = (_from(request, start) for start in _starts(request))
            fewer = next((r for r in shorter if len(r.media) < len(request.media)), None)
            if fewer is None:
                raise
            request = fewer


async def truncate(model: "Model", request: Request) -> Request:
    """The request as it is if its text fits. If not, cut so that an answer fits too."""
    request = await model.attachments.read(request)
    context = model.info.context_length
    room = min(request.sampling.max_tokens or context, context // 4)

    def fits(start: int, room: int) -> bool:
        text_only = replace(_from(request, start), media=())
        assert isinstance(text_only.prompt, Chat)
        try:
            prompt = model.planner.prompts.encode(text_only.prompt, text_only)
        except PromptTooLong:
            return False
        return len(prompt.token_ids) + room <= context

    def cut() -> Request:
        if not (starts := _starts(request)) or fits(0, room=1):
            return request
        index = bisect.bisect_left(starts, True, hi=len(starts) - 1, key=lambda s: fits(s, room))
        return _from(request, starts[index])

    return await asyncio.to_thread(cut)


def _starts(request: Request) -> list[int]:
    """Where a conversation may begin: not at a result, which would have lost its call."""
    assert isinstance(request.prompt, Chat)
    return [i for i, m in enumerate(request.prompt.messages) if m.role in ("user", "assistant")]


def _from(request: Request, start: int) -> Request:
    """The request without the messages before `start`, other than its instructions."""
    assert isinstance(request.prompt, Chat)
    items, messages, media = iter(request.media), [], []
    for index, message in enumerate(request.prompt.messages):
        own = [next(items) for part in message.parts if isinstance(part, MediaSlot)]
        if index >= start or message.role in INSTRUCTION_ROLES:
            messages.append(message)
            media += own
    return replace(request, prompt=replace(request.prompt, messages=messages), media=media)
