"""The token, sizes, disconnects, and the listener's life."""

import json
import re
import shutil
import signal
import socket
import subprocess
from types import SimpleNamespace

import openai
import psutil
import pytest
from prometheus_client.parser import text_string_to_metric_families

from enginebay.services.http.app import build_app
from enginebay.services.localai.client import free_address, spawned
from tests.checkpoints import SMOLLM, fetch
from tests.harness import RUN_SH, call_http, read_url, script, wait_until
from tests.services.http.support import AUTH, fetch_text, rejected, run_http, sent, user

# The official client calls /v1/completions deprecated.
pytestmark = pytest.mark.filterwarnings("ignore:deprecated")

ENDLESS = script("on and ", fault="hang")
SECRET = 'It\'s my "secret": keep it. '
IMAGE = {"type": "image", "source": {"data": "AAAA"}}
SILENT = script(fault="hang")


def metric(server, name):
    families = text_string_to_metric_families(fetch_text(server, "/metrics")[1])
    return sum(s.value for family in families for s in family.samples if s.name == name)


def num_open(server):
    return sum(metric(server, f"enginebay_requests_{state}") for state in ("running", "waiting"))


@pytest.mark.parametrize("headers", [{}, {"authorization": "Bearer sésame"}, {"x-api-key": "no"}])
def test_only_health_is_open_without_the_token(server, headers):
    routes = build_app(SimpleNamespace(cors_origins=()), None).routes
    statuses = {
        route.path: fetch_text(server, route.path, {} if "POST" in route.methods else None, headers)
        for route in routes
    }
    assert statuses.pop("/health") == (200, '{"status":"ready"}')
    assert {status for status, _ in statuses.values()} == {401}
    assert fetch_text(server, "/health/../metrics", None, headers)[0] == 401


def test_a_request_that_offers_an_upgrade_keeps_its_body(server):
    offer = {"connection": "Upgrade, HTTP2-Settings", "upgrade": "h2c", "http2-settings": ""}
    status, text = fetch_text(server, "/v1/completions", {"prompt": script("ok")}, AUTH | offer)
    assert (status, json.loads(text)["choices"][0]["text"]) == (200, "ok")
    assert "upgrade" not in server.log


@pytest.mark.parametrize("origin", ["https://app.example", "https://other.example"])
def test_only_a_listed_origin_gets_cors_headers(server, origin):
    preflight = {"origin": origin, "access-control-request-method": "POST"}
    preflight["access-control-request-headers"] = "authorization, x-api-key"
    allowed = origin if origin == "https://app.example" else None
    for method, headers in (("OPTIONS", preflight), ("POST", {"origin": origin})):
        response = call_http(method, f"http://{server.http_address}/v1/messages", headers=headers)
        assert response.headers.get("access-control-allow-origin") == allowed


def test_unknown_routes_and_models_have_the_error_shape(server, client):
    for path, expected in (("/docs", 404), ("/openapi.json", 404), ("/v1/completions", 405)):
        status, text = fetch_text(server, path)
        assert status == expected
        assert path in json.loads(text)["error"]["message"]
    assert [model.id for model in client.models.list()] == [client.models.retrieve("m").id]
    with rejected(404, "'other'", "['m']"):
        client.chat.completions.create(model="other", messages=user("Hi"))
    with rejected(400, "embedding model"):
        client.embeddings.create(model="m", input="Hi")


@pytest.mark.parametrize("body", [b"", b"[]", b"{", b'{"prompt": "\xff"}', b"[" * 100_000])
def test_a_body_that_is_no_json_object_is_refused(server, body):
    status, text = fetch_text(server, "/v1/completions", body)
    assert status == 400
    assert "the body" in text


@pytest.mark.parametrize("is_chunked", [False, True])
def test_a_large_body_is_refused(server, is_chunked):
    pieces = (b" " * 2**16 for _ in range(40))
    status, text = fetch_text(server, "/v1/completions", pieces if is_chunked else b"".join(pieces))
    assert status == 413
    assert "--max-message-mib" in text


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("prompt", [ENDLESS, SILENT, [ENDLESS, SILENT]])
def test_a_disconnect_aborts(server, stream, prompt):
    with sent(server, "/v1/completions", {"prompt": prompt, "stream": stream}):
        wait_until(lambda: num_open(server))
    wait_until(lambda: not num_open(server))
    assert "Traceback" not in server.log


@pytest.mark.parametrize(
    ("path", "body", "cause"),
    [
        ("/v1/chat/completions", {"model": "gpt-5"}, "no model is named 'gpt-5'"),
        ("/v1/chat/completions", {"temprature": 1}, "'temprature' is not a field"),
        ("/v1/chat/completions", {"temperature": -1}, "temperature must be"),
        ("/v1/chat/completions", {"messages": [{"role": SECRET}]}, "$.messages[0].role"),
        ("/v1/chat/completions", {"messages": user(SECRET * 2000)}, "context holds 4096"),
        ("/v1/chat/completions", {"grammar": f"root ::= {SECRET}"}, "cannot be enforced"),
        ("/v1/chat/completions", {"tool_choice": SECRET}, "is not understood"),
        ("/v1/messages", {"messages": user([{"type": SECRET}])}, "messages[0].content[0]"),
        ("/v1/messages", {"messages": user([IMAGE])}, "does not support"),
        ("/v1/messages", {"system": SECRET * 100_000}, "over the limit"),
        ("/chat/completions", {}, "use /v1/chat/completions"),
    ],
)
def test_a_refusal_leaves_one_line_with_its_cause_and_no_prompt(server, path, body, cause):
    start = len(server.log)
    assert fetch_text(server, path, {"messages": user(SECRET)} | body)[0] in (400, 404, 413)
    (line,) = server.log[start:].splitlines()
    assert cause in line
    assert "secret" not in line


def test_the_server_says_where_its_api_is(server):
    base = f"http://{server.http_address}/v1"
    assert base in fetch_text(server, "/")[1]
    for path in ("/models", "/v1/v1/models", "/api/tags"):
        status, text = fetch_text(server, path)
        assert (status, base in text) == (404, True)
    url, body = re.search(r"ready at .*; try: curl .* (\S+) -d '(.*)'", server.log).groups()
    assert fetch_text(server, url.removeprefix(base.removesuffix("/v1")), body)[0] == 200


def test_a_full_server_answers_429(server, client):
    with sent(server, "/v1/completions", {"prompt": ENDLESS, "n": 8}):
        wait_until(lambda: num_open(server))
        with rejected(429, "max_requests"):
            client.completions.create(model="m", prompt="Hi", stream=True)
    wait_until(lambda: not num_open(server))


def test_metrics_count_tokens(server, client):
    names = "generated_tokens_total", "prompt_tokens_total", "time_to_first_token_seconds_count"
    before = [metric(server, f"enginebay_{name}") for name in names]
    usage = client.completions.create(model="m", prompt="Hi").usage
    gains = [metric(server, f"enginebay_{n}") - b for n, b in zip(names, before, strict=True)]
    assert gains == [usage.completion_tokens, usage.prompt_tokens, 1]


def test_health_follows_the_model_and_a_stop_drains_then_cuts():
    with run_http() as server:
        client = server.openai
        assert fetch_text(server, "/health")[0] == 503
        assert client.models.list().data == []
        with rejected(503, "not loaded"):
            client.completions.create(model="", prompt="Hi")
        server.load_model(fetch(SMOLLM, weights=False))
        assert fetch_text(server, "/health")[0] == 200

        short, endless = (
            client.completions.create(model="", prompt=prompt, stream=True)
            for prompt in (script("a b c d e", interval=0.2), ENDLESS)
        )
        server.process.send_signal(signal.SIGTERM)
        assert "".join(chunk.choices[0].text for chunk in short) == "a b c d e"
        with pytest.raises(openai.APIError, match="server stopped"):
            list(endless)
        assert server.process.wait(15) == 0


@pytest.mark.skipif(not shutil.which("openssl"), reason="needs openssl to make a certificate")
def test_tls_without_grpc(tmp_path):
    key, certificate, address = tmp_path / "key.pem", tmp_path / "cert.pem", free_address()
    make = "openssl req -x509 -newkey ed25519 -nodes -subj /CN=test -addext"
    subprocess.run(
        [*make.split(), "subjectAltName=IP:127.0.0.1", "-keyout", key, "-out", certificate],
        check=True,
        capture_output=True,
    )
    model = "--model", fetch(SMOLLM, weights=False)
    tls = "--tls-cert", certificate, "--tls-key", key
    with spawned([RUN_SH, "--engine", "scripted", "--http", address, *model, *tls]) as process:
        wait_until(lambda: read_url(f"https://{address}/health", ca_certs=certificate), timeout=120)
        sockets = psutil.Process(process.pid).net_connections()
        assert [f"{s.laddr.ip}:{s.laddr.port}" for s in sockets if s.status == "LISTEN"] == [
            address
        ]


def test_a_port_in_use_is_the_last_line():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        address = f"127.0.0.1:{taken.getsockname()[1]}"
        command = [RUN_SH, "--engine", "scripted", "--addr", free_address(), "--http", address]
        result = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert result.returncode == 1
    assert "change --http" in result.stderr.splitlines()[-1]
