"""OpenAI's Responses API.

request.py, items.py, tools.py      the body, its input items and its tools, as a `Request`
writer.py                           the reply, whole or as events
store.py                            recent responses, which later requests may refer to
"""

import asyncio
from typing import TYPE_CHECKING

from starlette.requests import Request
from starlette.responses import Response

from ....common.errors import Unsupported
from .. import blocks
from ..tokens import count_prompt_tokens
from ..wire import Json, JsonObject
from .request import ResponsesBody, read_request
from .store import ResponseStore, StoredResponse
from .writer import ResponseWriter

if TYPE_CHECKING:
    from ....common.pipeline.model import Model


class Responses:
    """The routes, and the store that they share."""

    def __init__(self) -> None:
        self._store = ResponseStore()

    async def create(self, model: "Model", body: ResponsesBody) -> Response:
        read = await asyncio.to_thread(read_request, body, model, self._store)

        async def keep(response: JsonObject) -> bool:
            stored = await asyncio.to_thread(StoredResponse.encode, response, read.history)
            return self._store.put(stored, model.config.limits)

        writer = ResponseWriter(body, read, model, keep)
        return await blocks.respond(model.generate(read.request), writer, stream=body.stream)

    async def count_tokens(self, model: "Model", body: ResponsesBody) -> Response:
        read = await asyncio.to_thread(read_request, body, model, self._store)
        count = await count_prompt_tokens(model, read.request)
        return Json({"object": "response.input_tokens", "input_tokens": count})

    async def retrieve(self, request: Request) -> Response:
        if request.query_params.get("stream") == "true":
            raise Unsupported("a stored response cannot be streamed again; leave out stream")
        stored = self._store.get(request.path_params["id"])
        return Response(stored.response, media_type=Json.media_type)

    async def delete(self, request: Request) -> Response:
        id = self._store.get(request.path_params["id"]).id
        self._store.discard(id)
        return Json({"id": id, "object": "response", "deleted": True})
