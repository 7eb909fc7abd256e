"""Anthropic's Messages API.

request.py, turns.py, tools.py      the body, its messages and its tools, as a `Request`
writer.py                           the reply, whole or as events
"""

import asyncio
from typing import TYPE_CHECKING

from starlette.responses import Response

from ..shared import blocks
from ..shared.generation import without_tokens
from ..shared.prompt_tokens import count_prompt_tokens
from ..shared.wire import Json
from .request import MessagesBody, read_request
from .writer import MessageWriter

if TYPE_CHECKING:
    from ....common.pipeline.model import Model


async def create(model: "Model", body: MessagesBody) -> Response:
    request = await asyncio.to_thread(read_request, body, model)
    writer = MessageWriter(request, body.model or model.config.name, model.info.context_length)
    outputs = model.generate(request)
    if body.max_tokens == 0:  # This only fills the prefix cache.
        outputs = without_tokens(outputs)
    return await blocks.respond(model, request, outputs, writer, stream=body.stream)


async def count_tokens(model: "Model", body: MessagesBody) -> Response:
    request = await asyncio.to_thread(read_request, body, model)
    return Json({"input_tokens": await count_prompt_tokens(model, request)})
