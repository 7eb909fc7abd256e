"""Who may call: whoever has the token or, if there is none, anyone but a foreign web page."""

import ipaddress
import re

from starlette.datastructures import Headers

from ...common.errors import Forbidden
from ...common.grpc_auth import is_authorized
from ..hosting.config import ServerConfig
from .shared.errors import Unauthorized

# No site can make these point at its own pages. The last two are how a container names its host.
LOCAL_NAME = re.compile(r"|(.+\.)?localhost|host\.(docker|containers)\.internal")


def check_access(headers: Headers, config: ServerConfig) -> None:
    host = headers.get("host", "").lower()
    is_open_on_loopback = not config.token and config.http and config.http.is_loopback
    if is_open_on_loopback or config.allowed_hosts:
        _check_host(host, config.allowed_hosts)
    if config.token:
        _check_token(headers, config.token)
    elif origin := headers.get("origin"):
        _check_origin(origin.lower(), host, config.cors_origins)


def _host_name(host: str) -> str:
    """A Host header without its port."""
    return re.sub(r":\d*$", "", host).strip("[]").removesuffix(".")


def _check_token(headers: Headers, token: str) -> None:
    # Anthropic's clients send the bare token in a header of their own.
    offers = headers.get("authorization", ""), f"Bearer {headers.get('x-api-key', '')}"
    as_utf8 = (offer.encode("latin-1").decode(errors="replace") for offer in offers)
    if not any(is_authorized(offer, token) for offer in as_utf8):
        raise Unauthorized(
            "invalid token; send the header 'Authorization: Bearer TOKEN' or 'x-api-key: TOKEN'"
        )


def _check_host(host: str, allowed: tuple[str, ...]) -> None:
    """A site can point its own name at 127.0.0.1, and its pages may then read our replies."""
    name = _host_name(host)
    if LOCAL_NAME.fullmatch(name) or _is_address(name) or {name, "*"} & {*map(_host_name, allowed)}:
        return
    raise Forbidden(
        f"this server does not answer to the Host {name[:100]!r}; if that is your proxy's or "
        "container's name for it, add it with --allowed-host or ENGINEBAY_ALLOWED_HOSTS"
    )


def _check_origin(origin: str, host: str, allowed: tuple[str, ...]) -> None:
    """CORS only hides the reply. A browser sends a page's plain POST without asking first."""
    if origin.partition("://")[2] != host and not {origin, "*"} & {*allowed}:
        raise Forbidden(
            f"pages of the Origin {origin[:100]!r} may not call this server; "
            "allow them with --cors-origin or ENGINEBAY_CORS_ORIGINS"
        )


def _is_address(name: str) -> bool:
    try:
        ipaddress.ip_address(name)
    except ValueError:
        return False
    return True
