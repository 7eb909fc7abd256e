"""The routes."""

import asyncio
import time
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeVar

import prometheus_client
from fastapi import FastAPI, Request, Response
from starlette.exceptions import HTTPException

from ...common.metrics import REGISTRY
from ...common.pipeline.request import Request as CoreRequest
from ..server.config import ServerConfig
from ..server.host import ModelHost
from .bodies import Body, ChatBody, EmbeddingsBody, GenerationBody, RerankBody, TextBody
from .chat import ChatChoice
from .edge import HEALTH_PATH, Edge
from .generation import Generation
from .requests import choose_adapter, read_chat, read_text, served_names
from .responses import Json, error_response
from .text import TextChoice

if TYPE_CHECKING:
    from ...common.config.schema import ModelConfig
    from ...common.pipeline.model import Model

B = TypeVar("B", bound=Body)
G = TypeVar("G", bound=GenerationBody)


def build_app(config: ServerConfig, host: ModelHost) -> FastAPI:
    routes = Routes(host)
    app = FastAPI(openapi_url=None, redirect_slashes=False)
    app.add_middleware(Edge, token=config.token, max_body_bytes=config.max_message_bytes)
    app.add_exception_handler(HTTPException, _no_such_route)
    # Plain routes: msgspec reads the bodies, off the loop, so there is nothing to inject.
    for method, path, endpoint in (
        ("POST", "/v1/chat/completions", routes.chat_completions),
        ("POST", "/v1/completions", routes.completions),
        ("POST", "/v1/embeddings", routes.embeddings),
        ("POST", "/v1/rerank", routes.rerank),
        ("GET", "/v1/models", routes.models),
        ("GET", "/v1/models/{name:path}", routes.model),
        ("GET", HEALTH_PATH, routes.health),
        ("GET", "/metrics", routes.metrics),
    ):
        app.add_route(path, endpoint, [method])
    return app


class Routes:
    def __init__(self, host: ModelHost) -> None:
        self._host = host
        self._started_at = int(time.time())

    async def chat_completions(self, request: Request) -> Response:
        return await self._generate(request, ChatBody, read_chat, ChatChoice)

    async def completions(self, request: Request) -> Response:
        return await self._generate(request, TextBody, read_text, TextChoice)

    async def embeddings(self, request: Request) -> Response:
        model = self._host.model
        body = await asyncio.to_thread(_read_body, request, EmbeddingsBody, model)
        from .pooling import answer_embeddings

        return await answer_embeddings(model, body)

    async def rerank(self, request: Request) -> Response:
        model = self._host.model
        body = await asyncio.to_thread(_read_body, request, RerankBody, model)
        from .pooling import answer_rerank

        return await answer_rerank(model, body)

    async def models(self, request: Request) -> Response:
        names = served_names(self._host.model.config) if self._host.is_ready else []
        return Json({"object": "list", "data": [self._describe(name) for name in names]})

    async def model(self, request: Request) -> Response:
        name = request.path_params["name"]
        choose_adapter(name, self._host.model.config)
        return Json(self._describe(name))

    async def health(self, request: Request) -> Response:
        if self._host.is_ready:
            return Json({"status": "ready"})
        return Json({"status": "loading" if self._host.is_loading else "no model"}, 503)

    async def metrics(self, request: Request) -> Response:
        text = prometheus_client.generate_latest(REGISTRY)
        return Response(text, media_type="text/plain; version=0.0.4")

    async def _generate(
        self,
        request: Request,
        body_type: type[G],
        translate: Callable[[G, "ModelConfig"], list[CoreRequest]],
        kind: type[ChatChoice] | type[TextChoice],
    ) -> Response:
        model = self._host.model

        def read() -> Generation:
            body = _read_body(request, body_type, model)
            return Generation(model, body, translate(body, model.config), kind)

        return await (await asyncio.to_thread(read)).respond()

    def _describe(self, name: str) -> dict[str, Any]:
        return {
            "id": name,
            "object": "model",
            "created": self._started_at,
            "owned_by": "enginebay",
            "max_model_len": self._host.model.info.context_length,
        }


def _read_body(request: Request, body_type: type[B], model: "Model") -> B:
    body = body_type.read(request.state.body, model.config.limits)
    del request.state.body  # It may be tens of megabytes, and the request may run for minutes.
    return body


async def _no_such_route(request: Request, error: Any) -> Response:
    message = f"{error.detail}: {request.method} {request.scope['path'][:200]}"
    return error_response(error.status_code, message, headers=error.headers)
