"""Web pages of other sites cannot use a server that has no token."""

import pytest
from starlette.datastructures import Headers

from enginebay.common.errors import Forbidden
from enginebay.services.hosting.config import Address, ServerConfig
from enginebay.services.http.access import check_access
from tests.services.http.support import AUTH, TOKEN, fetch_text, run_http

HERE = "127.0.0.1:8000"


def check(headers, address=HERE, **settings):
    rest = dict.fromkeys(("engine", "grpc", "spec", "router", "encoder", "tls"))
    settings = {"token": "", "max_message_bytes": 0} | rest | settings
    check_access(Headers(headers), ServerConfig(http=Address.parse(address), **settings))


@pytest.mark.parametrize(
    ("headers", "setting"),
    [
        ({"host": "site.example:8000"}, {"allowed_hosts": ("site.example",)}),
        ({"host": "localhost.site.example"}, {"allowed_hosts": ("*",)}),
        ({"host": "127.0.0.1.site.example"}, {"address": "0.0.0.0:8000"}),
        ({"host": "site.example", "origin": "https://site.example"} | AUTH, {"token": TOKEN}),
        ({"host": HERE, "origin": "https://a.example"}, {"cors_origins": ("https://a.example",)}),
        ({"host": HERE, "origin": "http://127.0.0.1:5173"}, {"cors_origins": ("*",)}),
        ({"host": HERE, "origin": "null"}, {"cors_origins": ("*",)}),
    ],
)
def test_a_foreign_name_needs_the_operators_word(headers, setting):
    with pytest.raises(Forbidden, match=r"--allowed-host|--cors-origin"):
        check(headers)
    check(headers, **setting)


@pytest.mark.parametrize("host", [HERE, "[::1]:8000", "LocalHost", "host.docker.internal:8000"])
def test_this_machines_names_are_its_own_origin_too(host):
    check({"host": host, "origin": f"http://{host}"})
    with pytest.raises(Forbidden):
        check({"host": host, "origin": "http://site.example"}, "0.0.0.0:8000")


def test_a_real_server_refuses_before_it_does_anything():
    with run_http("--allowed-host", "Proxy.example", token="") as server:

        def status(path, body=None, **headers):
            return fetch_text(server, path, body, {"content-type": "text/plain"} | headers)[0]

        by_origin = status("/v1/completions", {"prompt": "Hi"}, origin="https://site.example")
        assert (by_origin, status("/v1/models", host="site.example")) == (403, 403)
        assert status("/v1/models", host="proxy.example:443") == 200
        assert status("/health", host="site.example") == 503
