"""The table of routes."""

import asyncio
import re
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

from ...common.engine import Feature
from ...common.pipeline.metrics import REGISTRY
from ..hosting.config import ServerConfig
from ..hosting.host import ModelHost
from . import chat, completions, messages, pooling, responses, tokens
from .edge import HEALTH_PATH, MESSAGES_PATH, METRICS_PATH, Edge, error_response
from .gauges import GatewayGauges
from .shared.body import Body
from .shared.errors import NotFound, WrongMethod, translate
from .shared.models import choose_adapter, served_names
from .shared.wire import Json

if TYPE_CHECKING:
    from ...common.pipeline.model import Model

B = TypeVar("B", bound=Body)


def build_app(config: ServerConfig, host: ModelHost) -> Starlette:
    middleware = [Middleware(Edge, config=config, host=host)]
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
            await host.wait_for_reload()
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
        Route("/v1/responses/{id}/input_items", stored.input_items),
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
        Route(METRICS_PATH, status.metrics),
        Route("/", _signpost),
    ]


def _read_body(request: Request, body_type: type[B], model: "Model") -> B:
    body = body_type.read(request.state.body, model.config.limits)
    del request.state.body  # It may be tens of megabytes, and the request may run for minutes.
    return body


async def _signpost(request: Request) -> Response:
    return Json({"message": f"This is Enginebay. {_where(request)}", "routes": _paths(request)})


async def _no_such_route(request: Request, cause: Any) -> Response:
    # A path can hold a stored response's id, which must not reach the log.
    path = re.sub(r"resp_\w+", "{id}", request.scope["path"][:200])
    if cause.status_code == 405:
        error = WrongMethod(f"{path} does not take {request.method}")
    elif (meant := "/v1" + re.sub(r"^(/v1|/api)*", "", path)) in _paths(request):
        error = NotFound(f"there is no {path}; use {meant}. {_where(request)}")
    else:
        error = NotFound(f"there is no {path}; GET / lists the routes. {_where(request)}")
    response = error_response(request, translate(error))
    response.headers.update(cause.headers or {})
    return response


def _paths(request: Request) -> list[str]:
    return list(dict.fromkeys(route.path for route in request.app.routes))


def _where(request: Request) -> str:
    root = str(request.base_url).removesuffix("/")
    return f"The base URL is {root}/v1 for OpenAI's clients, and {root} for Anthropic's"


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
        if self._host.is_ready:
            text += prometheus_client.generate_latest(GatewayGauges(self._host.model))
        return Response(text, media_type="text/plain; version=0.0.4")

    def _describe(self, name: str) -> dict[str, Any]:
        model = self._host.model
        # By this smg tells which engine's fields pair a prefill with a decode.
        is_half = model.info.features & {Feature.KV_TRANSFER, Feature.BOOTSTRAP}
        return {
            "id": name,
            "object": "model",
            "created": self._started_at,
            "owned_by": model.config.engine if is_half else "enginebay",
            "max_model_len": model.info.context_length,
        }
