import json
import subprocess

import pytest

from enginebay.services.localai.client import free_address
from tests.checkpoints import GRANITE, fetch
from tests.harness import RUN_SH
from tests.services.http.support import TOKEN, run_http

CALL = '<tool_call>\n{"name": "get_weather", "arguments": {"city": "Paris"}}\n</tool_call>'


@pytest.fixture(scope="module")
def server():
    script = json.dumps({"text": CALL, "max_model_len": 1024})
    with run_http("--model", fetch(GRANITE, weights=False), "--engine-args", script) as server:
        yield server


def bench(*args):
    command = [RUN_SH, "bench", "--token", TOKEN, *map(str, args)]
    return subprocess.run(command, capture_output=True, text=True, timeout=120)


@pytest.mark.parametrize("workload", ["random", "tools"])
def test_both_protocols_get_the_same_work(server, tmp_path, workload):
    figures, plot = tmp_path / "figures.json", tmp_path / "plot.png"
    result = bench(
        *(server.address, f"http://{server.http_address}", "--workload", workload),
        *("--requests", 6, "--prompt-tokens", 40, "--output-tokens", 16),
        *("--pid", server.process.pid, "--json", figures),
        *(("--plot", plot) if workload == "tools" else ()),
    )
    assert result.returncode == 0, result.stderr
    assert "Time to first token, p99 ms" in result.stdout
    grpc, http = json.loads(figures.read_text())["results"]
    assert grpc["num_tokens"] == http["num_tokens"] == 6 * 16
    assert grpc["num_prompt_tokens"] == http["num_prompt_tokens"]
    assert grpc["cpu_us_per_token"] is not None
    if workload == "tools":
        assert plot.read_bytes().startswith(b"\x89PNG")
    else:
        assert grpc["num_prompt_tokens"] == 6 * 40


def test_a_server_that_refuses_or_is_absent_is_an_error(server):
    refused = bench(f"http://{server.http_address}", "--prompt-tokens", 2000)
    absent = bench(free_address())
    assert (refused.returncode, absent.returncode) == (1, 1)
    assert "context holds 1024" in refused.stderr
    assert "UNAVAILABLE" in absent.stderr
