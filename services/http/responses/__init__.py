"""OpenAI's Responses API.

request.py, items.py, tools.py      the body, its input items and its tools, as a `Request`
custom.py, truncation.py            tools that take one text; cutting a history to fit
writer.py                           the reply, whole or as events
store.py, input_items.py            recent responses, which later requests may refer to
"""

import asyncio
from collections.abc import Awaitable, Callable
from typing import TYPE_CHECKING

from starlette.requests import Request
from starlette.responses import Response

from ....common.budget import BODY_COPIES, LIGHT_BODY_BYTES, Share
from ....common.errors import Unsupported
from ....common.lanes import HEAVY_TEXT, use_lane
from ....common.limits import Limits
from ..shared import blocks
from ..shared.prompt_tokens import count_prompt_tokens
from ..shared.wire import Holding, Json, JsonObject
from .input_items import list_input_items
from .request import ResponsesBody, ResponsesRequest, read_request, recall
from .store import ResponseStore, StoredResponse
from .truncation import generate_truncated, truncate
from .writer import ResponseWriter

if TYPE_CHECKING:
    from ....common.pipeline.model import Model


class Responses:
    """The routes, and the store that they share."""

    def __init__(self) -> None:
        self._store = ResponseStore()
        self._recalls: dict[Limits, Share] = {}

    async def create(self, model: "Model", body: ResponsesBody) -> Response:
        async def answer(read: ResponsesRequest) -> Response:
            async def keep(response: JsonObject) -> bool:
                stored = await asyncio.to_thread(StoredResponse.encode, response, read.history)
                return self._store.put(stored, model.config.limits)

            writer = ResponseWriter(body, read, model, keep)
            request, is_cut = read.request, body.truncation == "auto"
            outputs = generate_truncated(model, request) if is_cut else model.generate(request)
            return await blocks.respond(model, request, outputs, writer, stream=body.stream)

        return await self._read_and(answer, model, body)

    async def count_tokens(self, model: "Model", body: ResponsesBody) -> Response:
        async def answer(read: ResponsesRequest) -> Response:
            is_cut = body.truncation == "auto"
            request = await truncate(model, read.request) if is_cut else read.request
            count = await count_prompt_tokens(model, request)
            return Json({"object": "response.input_tokens", "input_tokens": count})

        return await self._read_and(answer, model, body)

    async def retrieve(self, request: Request) -> Response:
        if request.query_params.get("stream") == "true":
            raise Unsupported("a stored response cannot be streamed again; leave out stream")
        stored = self._store.get(request.path_params["id"])
        return Response(stored.response, media_type=Json.media_type)

    async def input_items(self, request: Request) -> Response:
        stored = self._store.get(request.path_params["id"])
        return await asyncio.to_thread(lambda: Json(list_input_items(stored, request.query_params)))

    async def delete(self, request: Request) -> Response:
        id = self._store.get(request.path_params["id"]).id
        self._store.discard(id)
        return Json({"id": id, "object": "response", "deleted": True})

    async def _read_and(
        self,
        answer: Callable[[ResponsesRequest], Awaitable[Response]],
        model: "Model",
        body: ResponsesBody,
    ) -> Response:
        """A small body can recall a large conversation, which is admitted as a body would be."""
        recalled = await asyncio.to_thread(recall, body, self._store)
        if (size := recalled.num_bytes) > LIGHT_BODY_BYTES:
            use_lane(HEAVY_TEXT)

        async def build() -> Response:
            return await answer(await asyncio.to_thread(read_request, body, model, recalled))

        limits = model.config.limits
        share = Share("stored conversations", limits.max_stored_bytes, limits.max_requests)
        share = self._recalls.setdefault(limits, share)
        return Holding(share.reserve(BODY_COPIES * size), build)
