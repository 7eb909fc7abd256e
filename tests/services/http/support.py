import contextlib
import itertools
import json
import socket
from types import SimpleNamespace

import anthropic
import openai
import pytest
from prometheus_client.parser import text_string_to_metric_families
from urllib3.connection import HTTPConnection

from enginebay.common.config.schema import LoraAdapter, Options
from enginebay.common.limits import Limits
from enginebay.services.localai.client import free_address
from tests.harness import run_server, wait_until

TOKEN = "sesame"
AUTH = {"authorization": f"Bearer {TOKEN}"}
PARIS = '<tool_call>\n{"name": "get_weather", "arguments": {"city": "Paris, France"}}\n</tool_call>'


@contextlib.contextmanager
def run_http(*args, token=TOKEN, **kwargs):
    """A server with both protocols. It gains `http_address` and the official clients."""
    address = free_address()
    with (
        run_server("--http", address, *args, token=token, **kwargs) as server,
        openai.OpenAI(base_url=f"http://{address}/v1", api_key=TOKEN, max_retries=0) as client,
        anthropic.Anthropic(base_url=f"http://{address}", api_key=TOKEN, max_retries=0) as claude,
    ):
        wait_until(lambda: is_listening(address))
        server.http_address, server.openai, server.anthropic = address, client, claude
        yield server


def is_listening(address):
    host, port = address.split(":")
    with socket.socket() as probe:
        return probe.connect_ex((host, int(port))) == 0


@contextlib.contextmanager
def sent(server, path, body=None, headers=AUTH):
    """The connection, once the request is on it. A body that is a generator goes in chunks."""
    with contextlib.closing(HTTPConnection(server.http_address)) as connection:
        data = json.dumps(body) if isinstance(body, dict) else body
        connection.request("GET" if body is None else "POST", path, data, headers)
        yield connection


def fetch_text(server, path, body=None, headers=AUTH):
    with sent(server, path, body, headers) as connection:
        response = connection.getresponse()
        return response.status, response.data.decode()


def post(server, path, **body):
    status, text = fetch_text(server, path, body, AUTH | {"content-type": "application/json"})
    assert status == 200, text
    return json.loads(text)


def fetch_events(server, path, **body):
    """The events of a Responses or Messages stream, each of which must be named for its type."""
    status, text = fetch_text(server, path, body | {"stream": True})
    assert status == 200, text
    frames = [frame.split("\n") for frame in text.split("\n\n")[:-1]]
    events = [json.loads(data.removeprefix("data: ")) for _, data in frames]
    assert [name for name, _ in frames] == [f"event: {event['type']}" for event in events]
    return events


def outline(events):
    """The events' types, with each run of one type counted once."""
    return [kind for kind, _ in itertools.groupby(event["type"] for event in events)]


def read_body(body_type, **fields):
    return body_type.read(json.dumps(fields).encode(), Limits())


def fake_model(**sampling_defaults):
    """All that reading a body needs of a model."""
    config = SimpleNamespace(
        name="m",
        identity="org/m",
        adapters=[LoraAdapter("pirate", "/pirate")],
        options=Options(model_aliases="gpt-5 claude-*"),
    )
    return SimpleNamespace(config=config, sampling_defaults=sampling_defaults)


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


def read_gauges(server):
    """The samples that a Kubernetes gateway reads, by name without `vllm:`. It sends no token."""
    status, text = fetch_text(server, "/metrics", headers={})
    assert status == 200, text
    samples = [each for family in text_string_to_metric_families(text) for each in family.samples]
    return {each.name[5:]: each for each in samples if each.name.startswith("vllm:")}


def check_gauges_follow_the_load(server):
    """For a server with --public-metrics, whose batch holds one sequence."""

    def load():
        gauges = read_gauges(server)
        names = "num_requests_running", "num_requests_waiting", "kv_cache_usage_perc"
        return [gauges[name].value for name in names] if names[-1] in gauges else []

    body = {"prompt": [20] * 300, "max_tokens": 1500, "ignore_eos": True, "stream": True}
    with contextlib.ExitStack() as stack:
        for _ in range(3):
            stack.enter_context(sent(server, "/v1/completions", body))
        share = wait_until(lambda: (now := load())[:2] == [1, 2] and now[2], 120)
        sizes = read_gauges(server)["cache_config_info"].labels
        assert 290 <= share * int(sizes["block_size"]) * int(sizes["num_gpu_blocks"]) <= 2048
    wait_until(lambda: load() == [0, 0, 0], 120)
