"""Runs the real server through run.sh, and talks to it over real gRPC."""

import contextlib
import json
import os
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

import grpc
import psutil
import pytest
import urllib3

from enginebay.services.localai import backend_pb2 as pb
from enginebay.services.localai.client import BackendClient, free_address, spawned

ROOT = Path(__file__).parent.parent
RUN_SH = str(ROOT / "run.sh")
Code = grpc.StatusCode


def tool(name, description, strict=False, **properties):
    schema = {"type": "object", "properties": properties, "required": list(properties)}
    function = {"name": name, "description": description, "strict": strict, "parameters": schema}
    return {"type": "function", "function": function}


WEATHER = tool("get_weather", "Get the current weather in a city.", city={"type": "string"})
CLOCK = tool("get_time", "Get the time in a time zone.", zone={"enum": ["UTC", "CET"]})


def script(text="", **fields):
    """Prompt text that makes the scripted engine play `text`."""
    body = json.dumps({"text": text, **fields}).replace("<", "\\u003c")
    return f"<script>{body}</script>"


def chat(*turns, tools=None, **fields):
    """Template-mode PredictOptions. A turn is a user's text, or the fields of a Message."""
    messages = [{"role": "user", "content": t} if isinstance(t, str) else t for t in turns]
    if tools:
        fields["Tools"] = json.dumps(tools)
    return pb.PredictOptions(UseTokenizerTemplate=True, Messages=messages, **fields)


def raw(prompt, **fields):
    return pb.PredictOptions(Prompt=prompt, **fields)


@dataclass
class Answer:
    """Replies, joined as LocalAI joins them."""

    replies: list

    @property
    def message(self):
        return b"".join(reply.message for reply in self.replies).decode()

    @property
    def deltas(self):
        return [delta for reply in self.replies for delta in reply.chat_deltas]

    @property
    def content(self):
        return "".join(delta.content for delta in self.deltas)

    @property
    def reasoning(self):
        return "".join(delta.reasoning_content for delta in self.deltas)

    @property
    def tool_calls(self):
        return [call for delta in self.deltas for call in delta.tool_calls]

    @property
    def calls(self):
        return [(call.name, json.loads(call.arguments)) for call in self.tool_calls]

    @property
    def tokens(self):
        return self.replies[-1].tokens

    @property
    def prompt_tokens(self):
        return self.replies[-1].prompt_tokens

    @property
    def logprobs(self):
        return json.loads(self.replies[-1].logprobs)["content"]


class Server(BackendClient):
    def __init__(self, address, token, process, log_path):
        super().__init__(address, token)
        self.process = process
        self._log_path = log_path

    @property
    def log(self):
        return self._log_path.read_text(errors="replace")

    def load_model(self, model, engine_args=None, **fields):
        engine_args = json.dumps(engine_args) if engine_args else ""
        self.load(pb.ModelOptions(Model=model, EngineArgs=engine_args, **fields))

    def future(self, method, request):
        return getattr(self._stub, method).future(request, metadata=self.metadata)

    def predict(self, options):
        return Answer([self.call("Predict", options)])

    def stream(self, options):
        return Answer(list(self.call("PredictStream", options)))

    def state(self):
        return pb.StatusResponse.State.Name(self.call("Status").state)

    def wait_for_state(self, state, timeout=300):
        wait_until(lambda: self.state() == state, timeout)

    def descendants(self):
        return psutil.Process(self.process.pid).children(recursive=True)

    def engine_process(self):
        children = psutil.Process(self.process.pid).children()
        return next(child for child in children if "process.child" in " ".join(child.cmdline()))


@contextlib.contextmanager
def run_server(*args, engine="scripted", token="", env=None):
    """`run.sh --engine ENGINE --addr ... ARGS`, healthy. With --model, waits for the model too."""
    address = free_address()
    env = os.environ | {"LOCALAI_GRPC_AUTH_TOKEN": token} | (env or {})
    command = [RUN_SH, "--engine", engine, "--addr", address, *args]
    with (
        tempfile.NamedTemporaryFile(prefix="server-", suffix=".log") as log,
        spawned(command, env=env, stdout=log, stderr=log) as process,
        Server(address, token, process, Path(log.name)) as server,
    ):
        try:
            server.wait_until_healthy(process)
            if "--model" in args or "--config" in args:
                server.wait_until_loaded()
            yield server
        except Exception as error:
            error.add_note(f"The server's log ends:\n{server.log[-4000:]}")
            raise


@contextlib.contextmanager
def refused(code, *words):
    """The block must fail with this status and a message that has each of `words`."""
    with pytest.raises(grpc.RpcError) as caught:
        yield
    details = caught.value.details()
    assert caught.value.code() == code, details
    assert all(word.lower() in details.lower() for word in words), details


def call_http(method, url, *, ca_certs=None, **options):
    """One try on a new connection, never through a proxy. Any status is returned."""
    with urllib3.PoolManager(retries=False, ca_certs=ca_certs) as pool:
        return pool.request(method, url, **options)


def read_url(url, **options):
    """The body, or None while the server is not there or does not answer 200."""
    with contextlib.suppress(urllib3.exceptions.HTTPError):
        response = call_http("GET", url, **options)
        return response.data if response.status == 200 else None
    return None


def wait_until(condition, timeout=30):
    deadline = time.monotonic() + timeout
    while not (result := condition()):
        assert time.monotonic() < deadline, f"still not true after {timeout} s"
        time.sleep(0.02)
    return result


def is_running(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


def wait_until_gone(processes, timeout=10):
    wait_until(lambda: not any(map(is_running, processes)), timeout)
