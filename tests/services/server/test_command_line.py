import json
import shutil
import subprocess

import psutil
import pytest

from enginebay.services.localai.client import BackendClient, free_address, spawned
from tests.harness import ROOT, RUN_SH, WEATHER, script


def run(*command, **kwargs):
    return subprocess.run(command, capture_output=True, text=True, timeout=120, **kwargs)


def test_run_sh_works_through_a_symlink_from_anywhere_and_execs(tmp_path):
    (tmp_path / "first").symlink_to(RUN_SH)
    (tmp_path / "a folder").mkdir()
    (tmp_path / "a folder/run.sh").symlink_to("../first")
    address = free_address()
    with (
        spawned(["a folder/run.sh", "--addr", address], cwd=tmp_path) as process,
        BackendClient(address) as client,
    ):
        client.wait_until_healthy(process)
        server = psutil.Process(process.pid)
        assert "python" in server.exe()
        # Health must not wait for a slow import, so there is none before the first load.
        slow = ("numpy", "tokenizers", "libtorch", "PIL")
        assert [m.path for m in server.memory_maps() if any(name in m.path for name in slow)] == []


def test_without_an_environment_the_last_line_names_the_command(tmp_path):
    result = run(shutil.copy(RUN_SH, tmp_path), "--engine", "vllm", "--addr", "127.0.0.1:1")
    assert result.returncode == 1
    assert result.stderr.splitlines()[-1].endswith(f"{tmp_path}/install.sh vllm")


@pytest.mark.parametrize(
    ("args", "words"),
    [
        (["--engine", "vlm"], "no engine named 'vlm'"),
        (["--addr", "50051"], "HOST:PORT"),
        (["serve", "--router"], "--model"),
        (["--model", "a", "--engine-args", "{"], "--engine-args is not valid JSON"),
        (["--port", "1"], "--port"),
        (["--config", "a.yaml", "--config=b.yaml"], "--config is given twice"),
    ],
)
def test_a_mistake_is_the_last_line(args, words):
    result = run(RUN_SH, *args)
    assert result.returncode != 0
    assert words in result.stderr.splitlines()[-1]


def test_install_refuses_an_interpreter_that_lacks_the_engine():
    result = run(ROOT / "install.sh", "trtllm", "--python", ROOT / ".venvs/transformers/bin/python")
    assert result.returncode == 1
    assert "has no trtllm" in result.stderr


def test_chat_shows_reasoning_calls_and_speed(tokenizer_only, tmp_path):
    (tmp_path / "tools.json").write_text(json.dumps([WEATHER]))
    call = '<tool_call>{"name": "get_weather", "arguments": {"city": "Oslo"}}</tool_call>'
    lines = [script(f"<think>Ask.</think>{call}"), script("[bold]Cold.\x1b[2J")]
    result = run(
        *(RUN_SH, "--engine", "scripted", "chat", "--model", tokenizer_only),
        *("-o", "reasoning_format:think", "--tools", tmp_path / "tools.json"),
        input="\n".join(lines),
    )
    assert result.returncode == 0, result.stderr
    assert "thinking> Ask.\n" in result.stdout
    assert 'call> get_weather({"city": "Oslo"})\n' in result.stdout
    assert "assistant> [bold]Cold.[2J\n" in result.stdout
    assert result.stdout.count("prompt tokens") == 2
