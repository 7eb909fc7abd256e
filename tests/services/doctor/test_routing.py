"""`doctor` and `register` on a models folder."""

import os
import re
import shutil
import sys
from pathlib import Path

import pytest

from enginebay.services.cli import doctor, register
from enginebay.services.doctor import routing
from enginebay.services.doctor.report import Case, Report, Verdict
from enginebay.services.doctor.worker import check_in_worker
from enginebay.services.localai.registration.installs import Install
from tests.services.cli.test_register import add_stock, contents

LINE = re.compile(rf"^  (\S+) +({'|'.join(Verdict)}) +(.*)$", re.MULTILINE)


def model(name, backend):
    return f"{{name: {name}, backend: {backend}, parameters: {{model: m}}}}"


@pytest.fixture
def models(tmp_path, monkeypatch):
    """A models folder beside a backends folder. The two installed engines accept any model."""
    installs = {e: Install(e, None, tmp_path / e, ("true",)) for e in ("transformers", "vllm")}
    for module in (doctor, register):
        monkeypatch.setattr(module, "find_installs", lambda: installs)

    def accept(command, variables, cases):
        return [Report(reasons=[f"on {command[-1]}"]) for _ in cases]

    monkeypatch.setattr(routing, "check_in_worker", accept)
    add_stock(tmp_path / "backends", {"cuda12-vllm": {"alias": "vllm"}})
    (tmp_path / "models").mkdir()
    return tmp_path / "models"


@pytest.fixture
def run(capsys):
    def run(command, *args, **flags):
        try:
            command(*args, **flags)
            status = 0
        except SystemExit as exit:
            status = exit.code
        lines = LINE.findall(capsys.readouterr().out)
        return status, {name: f"{verdict}: {reason}" for name, verdict, reason in lines}

    return run


@pytest.mark.parametrize(
    ("backend", "expected"),
    [
        ("transformers", "served: on transformers"),
        ("SentenceTransformers", "served: on transformers"),
        ("enginebay-vllm", "served: on vllm"),
        ("vllm", "served: on vllm"),
        ("llama-cpp", "served: on transformers"),
        ("cpu-llama-cpp", "not ours: it stays on LocalAI's cpu-llama-cpp backend"),
        ("vllm-omni", "not ours: it stays on LocalAI's vllm-omni backend"),
        ("sglang", "not ours: .* as that engine is not installed"),
        ("cuda12-sglang", "not ours"),
        ("''", "not ours: it names no backend"),
        ("enginebay-sglang", "will fail: sglang is not installed; "),
        ("cuda12-vllm", "will fail: .* write `backend: vllm`"),
    ],
)
def test_the_backends_name_decides_who_gets_a_model(models, run, backend, expected):
    (models / "m.yaml").write_text(model("m", backend))
    status, lines = run(doctor.doctor, models)
    assert re.match(expected, lines["m"])
    assert status == expected.startswith("will fail")


def test_a_folder_is_read_as_localai_reads_it(models, run):
    files = {
        "a.YML": f"[{model('one', 'vllm')}, {model('twice', 'vllm')}]",
        "b.yaml": model("twice", "whisper"),
        "alias.yaml": "{name: gpt-4, alias: one}",
        "broken.yaml": "name: x\n\tbackend: vllm",
        "empty.yaml": "# Nothing.",
        "off.yaml": "{name: 'off', backend: vllm, disabled: true}",
        "two-documents.yaml": f"{model('first', 'vllm')}\n---\n{model('second', 'vllm')}",
        **dict.fromkeys((".hidden.yaml", "m.yaml.bak", "sub/m.yaml"), model("skipped", "vllm")),
    }
    (models / "sub").mkdir()
    for name, text in files.items():
        (models / name).write_text(text)
    status, lines = run(doctor.doctor, models)
    assert status == 1
    assert {name: line.partition(":")[0] for name, line in lines.items()} == {
        **dict.fromkeys(("one", "gpt-4", "first"), "served"),
        **dict.fromkeys(("twice", "empty.yaml", "off"), "not ours"),
        "broken.yaml": "will fail",
    }
    assert "broken.yaml, line 2" in lines["broken.yaml"]


def test_register_prints_doctors_lines_and_a_dry_run_changes_nothing(models, run):
    (models / "m.yaml").write_text(f"[{model('a', 'vllm')}, {model('b', 'cuda12-vllm')}]")
    backends, before = models.parent / "backends", contents(models.parent)
    _, lines = run(doctor.doctor, models)
    assert len(lines) == 2
    assert run(register.register, backends, replace_stock=True, dry_run=True) == (1, lines)
    assert contents(models.parent) == before
    assert run(register.register, backends, replace_stock=True) == (0, lines)
    assert run(doctor.doctor, models) == (1, lines)
    registered = contents(models.parent)
    run(register.register, backends, undo=True, dry_run=True)
    assert contents(models.parent) == registered != before


def test_without_replace_stock_the_stock_names_are_not_ours(models, run, tmp_path):
    elsewhere = Path(shutil.move(models, tmp_path / "elsewhere"))
    (elsewhere / "m.yaml").write_text(f"[{model('a', 'vllm')}, {model('b', 'enginebay')}]")
    assert run(register.register, tmp_path / "backends") == (0, {})
    _, lines = run(register.register, tmp_path / "backends", models=elsewhere)
    assert [line.partition(":")[0] for line in lines.values()] == ["not ours", "served"]


def test_a_model_that_crashes_the_check_costs_only_its_own_line():
    program = """if True:
        import json, sys
        for case in json.load(sys.stdin):
            if case["path"] == "bad":
                sys.exit("it crashed")
            print('{"verdict": "served"}', flush=True)
    """
    cases = [Case("good"), Case("bad"), Case("caf\udce9")]
    first, bad, last = check_in_worker([sys.executable, "-c", program], os.environ, cases)
    assert (first.verdict, bad.verdict, last.verdict) == ("served", "unchecked", "served")
    assert "it crashed" in bad.problems[0]
