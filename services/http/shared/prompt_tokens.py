"""A chat's prompt as tokens, for the routes that count or list them without generating."""

import asyncio
from contextlib import aclosing
from dataclasses import replace
from typing import TYPE_CHECKING

from ....common.chat.messages import Chat
from ....common.engine import Sampling
from ....common.pipeline.request import Request

if TYPE_CHECKING:
    from ....common.pipeline.model import Model


async def count_prompt_tokens(model: "Model", request: Request) -> int:
    """What the usage of `request` would count as its input."""
    request = await model.attachments.read(request)
    model.validator.check_request(request)
    if not request.media:
        return len(await asyncio.to_thread(encode_chat, model, request))
    # Only the engine knows how many tokens a media item becomes, so it has to read the prompt.
    probe = replace(request, sampling=Sampling(max_tokens=1), constraint=None)
    async with aclosing(model.generate(probe)) as outputs:
        return [output.prompt.num_tokens async for output in outputs][-1]


def encode_chat(model: "Model", request: Request) -> list[int]:
    assert isinstance(request.prompt, Chat)
    model.config.limits.check("max_tools", len(request.tools), "tools")
    return model.planner.prompts.tokenize(request.prompt, request)
