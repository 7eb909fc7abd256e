"""`enginebay parse`, run as a user runs it."""

import json
import subprocess
import sys

import pytest

from enginebay.common.chat.source import read_template
from tests.common.parsing.support import CASES, TOOLS

LINE = json.dumps(
    {"reasoning_parser": "qwen3", "output": "<think>é</think>Yes"}, ensure_ascii=False
)
ANSWER = {"content": "Yes", "reasoning": "é", "tool_calls": [], "deltas": 2}


def run(data, *args, flags=()):
    command = [sys.executable, *flags, "-m", "enginebay.services.cli", "parse", *args]
    done = subprocess.run(command, input=data, capture_output=True, timeout=60)
    return (
        done.returncode,
        [json.loads(line) for line in done.stdout.splitlines()],
        done.stderr.decode(),
    )


def test_cases_in_chunks():
    code, results, errors = run("\n".join(map(json.dumps, CASES)).encode(), "--chunk", "3")
    assert (code, errors) == (0, "")
    for case, result in zip(CASES, results, strict=True):
        assert result.pop("deltas") > 0
        stripped = {key: result[key].strip() for key in ("content", "reasoning")}
        assert result | stripped == case["expect"]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_windows_files_read_the_same(encoding):
    assert run(f"{LINE}\r\n\r\n  \r\n{LINE}\r\n".encode(encoding)) == (0, [ANSWER] * 2, "")


def test_bad_lines_are_numbered_and_the_rest_go_on():
    lines = [b"{oops", b"", b"[]", b'{"output": "", "tools": 1}', b"\xe9", LINE.encode()]
    code, results, errors = run(b"\n".join(lines))
    assert (code, results) == (1, [ANSWER])
    assert [line.split(":")[0] for line in errors.splitlines()] == [
        f"line {n}" for n in (1, 3, 4, 5)
    ]


def test_model_detects_formats_without_transformers(tmp_path):
    templates = [
        {"name": "default", "template": ""},
        {"name": "tool_use", "template": "[TOOL_CALLS]"},
    ]
    (tmp_path / "tokenizer_config.json").write_text(json.dumps({"chat_template": templates}))
    line = json.dumps({"tools": TOOLS, "output": "[TOOL_CALLS]clock[ARGS]{}"}).encode()
    _, [result], errors = run(line, "--model", str(tmp_path), flags=["-X", "importtime"])
    assert result["tool_calls"] == [{"name": "clock", "arguments": {}}]
    assert "tool format mistral" in errors and "transformers" not in errors


def test_a_model_without_a_template_is_refused(tmp_path):
    code, _, errors = run(b"", "--model", str(tmp_path))
    assert code == 2 and "no chat template" in errors


def test_the_template_is_the_one_that_serve_would_use(tmp_path):
    (tmp_path / "chat_template.json").write_text(json.dumps({"chat_template": "[TOOL_CALLS]"}))
    (tmp_path / "chat_template.jinja").write_text("<tool_call>")
    assert read_template(tmp_path) == "[TOOL_CALLS]"
    _, _, errors = run(b'{"output": ""}', "--model", str(tmp_path))
    assert "tool format mistral" in errors
