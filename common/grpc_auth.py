"""The bearer token that guards every RPC and route."""

import hmac
import os
from collections.abc import Awaitable, Callable
from typing import Any

import grpc

TOKEN_VARIABLE = "LOCALAI_GRPC_AUTH_TOKEN"
# Kubernetes probes and load balancers cannot send a token, and learn only "serving" or not.
EXEMPT_PREFIX = "/grpc.health.v1.Health/"


def token_from_environment() -> str:
    """The token, or an empty string if none is required."""
    return os.environ.get(TOKEN_VARIABLE, "")


def is_authorized(header: str, token: str) -> bool:
    """Whether an `authorization` header carries `token`, in time that does not betray it."""
    scheme, _, offered = header.partition(" ")
    matches = hmac.compare_digest(os.fsencode(offered), os.fsencode(token))
    return matches and scheme.lower() == "bearer"


class TokenInterceptor(grpc.aio.ServerInterceptor):
    def __init__(self, token: str) -> None:
        self._token = token
        # On the wire every kind of RPC is a pair of streams, so this one handler refuses them all.
        self._refusal: grpc.RpcMethodHandler[Any, Any] = grpc.stream_stream_rpc_method_handler(
            _refuse
        )

    async def intercept_service(
        self, continuation: Callable[[Any], Awaitable[Any]], handler_call_details: Any
    ) -> Any:
        metadata: dict[str, Any] = dict(handler_call_details.invocation_metadata or ())
        header = metadata.get("authorization", "")
        is_exempt = handler_call_details.method.startswith(EXEMPT_PREFIX)
        if is_exempt or is_authorized(header, self._token):
            return await continuation(handler_call_details)
        return self._refusal


async def _refuse(requests: Any, context: Any) -> None:
    await context.abort(grpc.StatusCode.UNAUTHENTICATED, "invalid token")
