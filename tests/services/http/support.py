import contextlib
import http.client
import json
import socket

import openai
import pytest

from enginebay.services.localai.client import free_address
from tests.harness import run_server, wait_until

TOKEN = "sesame"
AUTH = {"authorization": f"Bearer {TOKEN}"}


@contextlib.contextmanager
def run_http(*args, token=TOKEN, **kwargs):
    """A server with both protocols. It gains `http_address` and `openai`, the official client."""
    address = free_address()
    with (
        run_server("--http", address, *args, token=token, **kwargs) as server,
        openai.OpenAI(base_url=f"http://{address}/v1", api_key=TOKEN, max_retries=0) as client,
    ):
        wait_until(lambda: is_listening(address))
        server.http_address, server.openai = address, client
        yield server


def is_listening(address):
    host, port = address.split(":")
    with socket.socket() as probe:
        return probe.connect_ex((host, int(port))) == 0


@contextlib.contextmanager
def sent(server, path, body=None, headers=AUTH):
    """The connection, once the request is on it. A body that is a generator goes in chunks."""
    with contextlib.closing(http.client.HTTPConnection(server.http_address)) as connection:
        data = json.dumps(body) if isinstance(body, dict) else body
        connection.request("GET" if body is None else "POST", path, data, headers)
        yield connection


def fetch_text(server, path, body=None, headers=AUTH):
    with sent(server, path, body, headers) as connection:
        response = connection.getresponse()
        return response.status, response.read().decode()


def user(text):
    return [{"role": "user", "content": text}]


@contextlib.contextmanager
def rejected(status, *words):
    with pytest.raises(openai.APIStatusError) as caught:
        yield
    error = caught.value
    assert error.status_code == status, error
    assert set(error.body) == {"message", "type", "param", "code"}
    assert all(word in error.body["message"] for word in words), error
