"""Anthropic's Messages API: request.py reads the body, and writer.py spells the reply."""

import asyncio
from typing import TYPE_CHECKING

from starlette.responses import Response

from .. import blocks
from ..tokens import count_prompt_tokens
from ..wire import Json
from .request import MessagesBody, read_request
from .writer import MessageWriter

if TYPE_CHECKING:
    from ....common.pipeline.model import Model


async def create(model: "Model", body: MessagesBody) -> Response:
    request = await asyncio.to_thread(read_request, body, model)
    writer = MessageWriter(request, body.model or model.config.name, model.info.context_length)
    return await blocks.respond(model, request, writer, stream=body.stream)


async def count_tokens(model: "Model", body: MessagesBody) -> Response:
    request = await asyncio.to_thread(read_request, body, model)
    return Json({"input_tokens": await count_prompt_tokens(model, request)})
