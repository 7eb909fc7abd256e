"""The table of routes."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from typing import TYPE_CHECKING, Any, TypeVar

import prometheus_client
from starlette.applications import Starlette
from starlette.middleware import Middleware
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from ...common.metrics import REGISTRY
from ..server.config import ServerConfig
from ..server.host import ModelHost
from . import chat, completions, messages, pooling, responses, tokens
from .body import Body
from .edge import HEALTH_PATH, MESSAGES_PATH, Edge, error_response
from .errors import NotFound, WrongMethod
from .models import choose_adapter, served_names
from .wire import Json

if TYPE_CHECKING:
    from ...common.pipeline.model import Model

B = TypeVar("B", bound=Body)


def build_app(config: ServerConfig, host: ModelHost) -> Starlette:
    edge = Middleware(Edge, token=config.token, max_body_bytes=config.max_message_bytes, host=host)
    middleware = [edge]
    if origins := config.cors_origins:
        # Outermost, as a browser's preflight has no token, and a page must be able to read a 401.
        cors = Middleware(
            CORSMiddleware, allow_origins=origins, allow_methods=["*"], allow_headers=["*"]
        )
        middleware.insert(0, cors)
    handlers = dict.fromkeys((404, 405), _no_such_route)
    app = Starlette(routes=_routes(host), middleware=middleware, exception_handlers=handlers)
    app.router.redirect_slashes = False
    return app


def _routes(host: ModelHost) -> list[Route]:
    def post(
        path: str, body_type: type[B], answer: Callable[["Model", B], Awaitable[Response]]
    ) -> Route:
        async def endpoint(request: Request) -> Response:
            model = host.model
            body = await asyncio.to_thread(_read_body, request, body_type, model)
            return await answer(model, body)

        return Route(path, endpoint, methods=["POST"])

    stored, status = responses.Responses(), _Status(host)
    return [
        post("/v1/chat/completions", chat.ChatBody, chat.create),
        post("/v1/completions", completions.TextBody, completions.create),
        post("/v1/responses", responses.ResponsesBody, stored.create),
        post("/v1/responses/input_tokens", responses.ResponsesBody, stored.count_tokens),
        Route("/v1/responses/{id}", stored.retrieve),
        Route("/v1/responses/{id}", stored.delete, methods=["DELETE"]),
        post(MESSAGES_PATH, messages.MessagesBody, messages.create),
        post(f"{MESSAGES_PATH}/count_tokens", messages.MessagesBody, messages.count_tokens),
        post("/v1/embeddings", pooling.EmbeddingsBody, pooling.embeddings),
        *(post(f"{v}/rerank", pooling.RerankBody, pooling.rerank) for v in ("", "/v1", "/v2")),
        *(post(f"{v}/score", pooling.ScoreBody, pooling.score) for v in ("", "/v1")),
        post("/tokenize", tokens.TokenizeBody, tokens.tokenize),
        post("/detokenize", tokens.DetokenizeBody, tokens.detokenize),
        Route("/v1/models", status.models),
        Route("/v1/models/{name:path}", status.model),
        Route(HEALTH_PATH, status.health),
        Route("/metrics", status.metrics),
    ]


def _read_body(request: Request, body_type: type[B], model: "Model") -> B:
    body = body_type.read(request.state.body, model.config.limits)
    del request.state.body  # It may be tens of megabytes, and the request may run for minutes.
    return body


async def _no_such_route(request: Request, cause: Any) -> Response:
    kind = NotFound if cause.status_code == 404 else WrongMethod
    error = kind(f"{cause.detail}: {request.method} {request.scope['path'][:200]}")
    response = error_response(request, error)
    response.headers.update(cause.headers or {})
    return response


class _Status:
    """The routes that describe the server."""

    def __init__(self, host: ModelHost) -> None:
        self._host = host
        self._started_at = int(time.time())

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

    def _describe(self, name: str) -> dict[str, Any]:
        return {
            "id": name,
            "object": "model",
            "created": self._started_at,
            "owned_by": "enginebay",
            "max_model_len": self._host.model.info.context_length,
        }
