"""`enginebay serve MODEL`, as someone who knows other servers would type it."""

import contextlib
import os
import shlex

import openai
import psutil
import pytest

from enginebay.services.cli.arguments import ENGINE_VARIABLE
from enginebay.services.cli.main import _is_for_vllm
from enginebay.services.localai.client import free_address, spawned
from tests.checkpoints import SMOLLM, fetch
from tests.harness import RUN_SH, wait_until, wait_until_gone


@pytest.mark.long
def test_a_standalone_server_takes_the_usual_flags_and_outlives_its_shell():
    host, port = free_address().split(":")
    command = [RUN_SH, "--engine", "scripted", "serve", fetch(SMOLLM, weights=False), "--name=m"]
    command += ["--host", host, "--port", port, "--api-key", "k", "--max-model-len", "77"]
    command += ["-o", "max_new_tokens=2"]
    env = os.environ | {"LOCALAI_BACKEND_PARENT_WATCH_INTERVAL": "1ms"}
    del env["LOCALAI_BACKEND_PARENT_WATCH"]
    client = openai.OpenAI(base_url=f"http://{host}:{port}/v1", api_key="k", max_retries=0)

    def models():
        with contextlib.suppress(openai.APIConnectionError):
            return client.models.list().data

    with client, spawned(["bash", "-c", f"{shlex.join(command)} & wait"], env=env) as shell:
        (server,) = wait_until(psutil.Process(shell.pid).children)
        try:
            wait_until(lambda: server.net_connections())
            shell.kill()
            assert [model.max_model_len for model in wait_until(models, timeout=120)] == [77]
            reply = client.responses.create(model="m", input="Hi")
            assert (reply.output_text, reply.status) == ("This is", "incomplete")
            with pytest.raises(openai.AuthenticationError):
                client.with_options(api_key="other").models.list()
            listening = [s.laddr.port for s in server.net_connections() if s.status == "LISTEN"]
            assert listening == [int(port)]
        finally:
            server.terminate()
            wait_until_gone([server])


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ([], False),
        (["--port=1", "--max-model-len", "9", "-o", "a=b"], False),
        (["--port=1", "--data-parallel-size", "2", "--headless"], True),
    ],
)
def test_only_vllms_own_flags_hand_over_to_vllm(monkeypatch, flags, expected):
    monkeypatch.setenv(ENGINE_VARIABLE, "vllm")
    assert _is_for_vllm(["serve", "a/model", *flags]) == expected
