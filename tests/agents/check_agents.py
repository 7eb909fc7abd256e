"""Real coding agents, started as the manual says. `make test-agents` installs them and runs this.

Each works through two turns against the scripted engine. What it sent is then sent again to the
embedded engine, with small random models, to see how much the prefix cache supplies.
"""

import asyncio
import json
import os
import re
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import pytest

from tests.agents.agents import AGENTS, LAST_ANSWER
from tests.agents.recorder import recording
from tests.checkpoints import GRANITE, fetch
from tests.services.http.support import fetch_text, run_http

# Longer than any of the agents waits in silence.
DELAY = float(os.environ.get("ENGINEBAY_TEST_DELAY", 330))
FLAGS = "--max-model-len", "32768", "--alias", "*"
SECOND_QUESTION = "Is anything left to do?"

pytestmark = pytest.mark.timeout(1200)


@dataclass
class Session:
    home: Path
    exchanges: list
    last_output: str
    log: str


async def run_session(name, home):
    agent = AGENTS[name]
    agent.move_in(home)
    script = "--engine-args", json.dumps(agent.script(home, DELAY))
    with run_http("--model", fetch(GRANITE, weights=False), *FLAGS, *script, token="") as server:
        async with recording(server.http_address) as (address, exchanges):
            await agent.run(address, home, "Make the greeting a farewell.")
            output = await agent.run(address, home, SECOND_QUESTION, again=True)
        return Session(home, exchanges, output, server.log)


@pytest.fixture(scope="module")
def sessions(request, tmp_path_factory):
    """They run side by side, since each mostly waits for its first token."""
    names = {item.callspec.params["name"] for item in request.session.items}
    with ThreadPoolExecutor(len(names)) as pool:
        runs = {name: run_session(name, tmp_path_factory.mktemp(name)) for name in names}
        yield {name: pool.submit(asyncio.run, run) for name, run in runs.items()}


@pytest.mark.parametrize("name", AGENTS)
def test_two_turns_with_a_slow_start_an_edit_and_an_image(sessions, name):
    session = sessions[name].result()
    assert (session.home / "project/greet.py").read_text() == 'print("Goodbye")\n'
    assert LAST_ANSWER in session.last_output
    assert {exchange.status for exchange in session.exchanges} == {200}, session.log
    assert set(re.findall(r"finish=(\w+)", session.log)) == {"stop"}, session.log
    # The others know that the model cannot see, and keep an image to themselves.
    sent = json.dumps(session.exchanges[-1].body)
    if name in ("codex", "claude"):
        assert "image/png" in sent
    if name == "claude":
        assert "application/pdf" in sent and "tool_reference" in sent


@pytest.fixture(scope="module", params=["qwen3", "qwen3_5_text"], ids=["dense", "hybrid"])
def real_server(request, tmp_path_factory):
    """Random weights, under granite's tokenizer. ENGINEBAY_TEST_TEMPLATE replaces its template."""
    from tests.tiny_models import build_text_model

    folder, tokenizer = tmp_path_factory.mktemp("model"), fetch(GRANITE, weights=False)
    size = json.loads(Path(tokenizer, "config.json").read_text())["vocab_size"]
    build_text_model(folder, request.param, vocab_size=size, max_position_embeddings=32768)
    options = ["-o", f"tokenizer:{tokenizer}"]
    if template := os.environ.get("ENGINEBAY_TEST_TEMPLATE"):
        options += ["-o", f"chat_template:{template}"]
    with run_http("--model", str(folder), *FLAGS, *options, engine="transformers") as server:
        yield server


@pytest.mark.parametrize("name", AGENTS)
def test_the_second_turn_is_cached(request, sessions, real_server, name):
    if name == "aider":
        reason = "it puts the history before its files, so only half of its 700 tokens repeat"
        request.applymarker(pytest.mark.xfail(reason=reason, strict=True))
    for exchange in sessions[name].result().exchanges:
        limit = "max_output_tokens" if exchange.path == "/v1/responses" else "max_tokens"
        status, text = fetch_text(real_server, exchange.path, exchange.body | {limit: 8})
        assert status == 200, text
        if SECOND_QUESTION in json.dumps(exchange.body):
            break
    total, cached = re.findall(r"prompt_tokens=(\d+) cached_tokens=(\d+)", real_server.log)[-1]
    print(f"{name}: {cached} of {total} tokens were cached")  # noqa: T201
    assert int(cached) >= 0.95 * int(total)
