import contextlib
import os
import re
import shutil
import subprocess
import tempfile
from pathlib import Path

import pytest

from enginebay.services.cli.arguments import ENGINE_VARIABLE
from enginebay.services.cli.doctor import doctor
from enginebay.services.cli.register import register
from enginebay.services.doctor import routing
from enginebay.services.doctor.model_check import ModelCheck
from enginebay.services.localai.config.model_yaml import read_model_yaml
from enginebay.services.localai.registration.installs import find_installs
from tests.checkpoints import CROSS_ENCODER, GRANITE, SMOLLM, SMOLVLM, fetch
from tests.harness import ROOT, RUN_SH, chat, run_server, script
from tests.services.doctor.test_routing import LINE

EXAMPLES = sorted((ROOT / "examples").glob("*.yaml"))


def engine_of(example):
    return example.stem.partition("-")[0]


def check_here(command, variables, cases):
    """Spares each test a process, and its import of torch."""
    checks = [ModelCheck(case, command[-1]) for case in cases]
    with tempfile.TemporaryDirectory() as scratch:
        for check in checks:
            check.resolve(Path(scratch))
        return [check.finish() for check in checks]


@pytest.fixture
def config(tmp_path):
    def config(text, model=SMOLLM):
        (tmp_path / "model").symlink_to(fetch(model))
        (tmp_path / "model.yaml").write_text(f"parameters: {{model: model}}\n{text}")
        return tmp_path / "model.yaml"

    return config


@pytest.fixture
def examine(capsys, monkeypatch):
    monkeypatch.delenv(ENGINE_VARIABLE, raising=False)
    monkeypatch.setattr(routing, "check_in_worker", check_here)

    def examine(path=None):
        try:
            doctor(path)
            status = 0
        except SystemExit as exit:
            status = exit.code
        return status, capsys.readouterr().out

    return examine


def test_it_shows_what_a_config_resolves_to(config, examine):
    text = "engine_args: {context_length: '512', block_size: 32, chunked_prefill_size: 8}"
    status, report = examine(config(text, GRANITE))
    assert status == 0
    assert "tool format hermes: the chat template has <tool_call>" in report
    assert "max_model_len=512" in report
    assert "block_size=32" in report
    assert "warning: ignoring 'chunked_prefill_size': it tunes sglang" in report
    assert ["task", "generate"] in [line.split() for line in report.splitlines()]


def test_it_says_which_path_a_model_takes_and_why(config, examine):
    _, report = examine(config("engine_args: {device: cpu, cpu_kernels: off}"))
    assert "paged and batched" in report
    assert "It runs on torch because cpu_kernels is off" in report


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("engine_args: {blok_size: 32}", "did you mean 'block_size'"),
        ("engine_args: {block_size: many}", "block_size"),
        ("options: ['max_num_seq:4']", "did you mean 'max_num_seqs'"),
        ("max_model_length: 512", "did you mean 'max_model_len'"),
        ("dtype: float17", "dtype cannot be 'float17'"),
        ("type: OVModelForCausalLM", "OpenVINO"),
        ("lora_adapter: ./absent", "./absent"),
        ("\tdtype: float32", "line 2"),
        ("backend: enginebay", "add `template: {use_tokenizer_template: true}`"),
        ("backend: enginebay\ncontext_size: '512'", "LocalAI itself refuses"),
        ("backend: enginebay\ncontext_size: 512.5", "whole number"),
        ("dtype: '[/bold]'", "[/bold]"),
    ],
)
def test_a_problem_is_named_and_fails_the_command(config, examine, text, words):
    status, report = examine(config(text))
    assert status == 1
    assert words in report.partition("\nproblem: ")[2]


TEMPLATE = "template: {use_tokenizer_template: true}\n"


@pytest.mark.parametrize(
    ("model", "text", "advice"),
    [
        (SMOLLM, TEMPLATE, None),
        (SMOLLM, "known_usecases: [completion]", None),
        (SMOLLM, "template: {chat: '{{.Input}}'}", None),
        (SMOLVLM, TEMPLATE, "`known_usecases: [chat, vision]`"),
        (SMOLVLM, TEMPLATE + "known_usecases: [FLAG_CHAT, FLAG_VISION]", None),
        (CROSS_ENCODER, "", "`known_usecases: [rerank]`"),
        (CROSS_ENCODER, "reranking: true", None),
        (GRANITE, TEMPLATE, "`function: {grammar: {schema_type: json}}`"),
    ],
)
def test_it_gives_the_line_without_which_localai_hides_a_use(config, examine, model, text, advice):
    status, report = examine(config(f"backend: enginebay\n{text}", model))
    assert status == 0
    assert (advice or "No problems found") in report
    assert ("No problems found" in report) == (advice is None)


@pytest.mark.usefixtures("examine")
@pytest.mark.parametrize("line", ["use_tokenizer_template: true", "known_usecases: [chat, vision]"])
def test_register_gives_the_missing_lines_too(config, capsys, line):
    models = config("name: m\nbackend: enginebay", SMOLVLM).parent
    with contextlib.suppress(SystemExit):
        register(models / "backends", models=models, dry_run=True)
    assert line in " ".join(capsys.readouterr().out.split())


@pytest.mark.parametrize(
    "text",
    [
        "backend: enginebay",
        "backend: enginebay\ntype: OVModelForCausalLM",
        "backend: enginebay\nenforce_eager: 'true'",
        "backend: whisper",
        "max_model_length: 9",
        "dtype: float17",
    ],
)
def test_a_file_and_its_folder_get_one_verdict(config, examine, text):
    path = config(f"name: m\n{text}")
    (status, alone), (folders_status, listed) = examine(path), examine(path.parent)
    ((_, verdict, _),) = LINE.findall(listed)
    assert re.search(rf"verdict +{verdict}", alone)
    assert status == folders_status


def test_a_folder_without_weights_is_a_problem(examine, tmp_path):
    shutil.copytree(fetch(SMOLLM), tmp_path / "m", ignore=shutil.ignore_patterns("*.safetensors"))
    (tmp_path / "m.yaml").write_text("parameters: {model: m}")
    status, report = examine(tmp_path / "m.yaml")
    assert (status, "has no weights" in report) == (1, True)


def test_gpus_are_read_from_the_drivers_tool(examine, tmp_path, monkeypatch):
    tool = tmp_path / "nvidia-smi"
    tool.write_text("#!/bin/sh\necho 'NVIDIA H100, 80000 MiB, 81559 MiB, 580.1'")
    tool.chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")
    assert "NVIDIA H100, 80000 MiB free of 81559 MiB, driver 580.1" in examine()[1]


def test_serve_reads_the_same_file(config):
    with run_server("--config", config("options: ['max_new_tokens:2']")) as server:
        assert server.predict(chat(script("one two three"))).message == "one two"


@pytest.mark.parametrize("example", EXAMPLES, ids=lambda path: path.stem)
def test_an_example_names_its_engine_and_only_known_keys(example, caplog):
    assert read_model_yaml(example, engine_of(example)).name
    assert all("LocalAI itself applies" in message for message in caplog.messages)


def run_doctor(engine, path):
    if engine not in find_installs():
        pytest.skip(f"{engine} is not installed")
    command = [RUN_SH, "--engine", engine, "doctor", "--config", path]
    return subprocess.run(command, capture_output=True, text=True)


@pytest.mark.slow
@pytest.mark.parametrize("example", EXAMPLES, ids=lambda path: path.stem)
def test_an_example_passes_on_its_engine(example):
    result = run_doctor(engine_of(example), example)
    assert result.returncode == 0, result.stdout + result.stderr


@pytest.mark.engines
@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "meant"), [("vllm", "cpu_offload_gb"), ("sglang", "schedule_policy")]
)
def test_a_misspelt_argument_is_found_by_the_installed_engine(config, name, meant):
    result = run_doctor(name, config(f"engine_args: {{{meant[:-1]}: 1}}"))
    assert result.returncode == 1
    assert f"did you mean {meant!r}" in result.stdout


def test_text_that_the_terminal_cannot_show_is_escaped(config):
    command = [RUN_SH, "--engine", "scripted", "doctor", "--config", config("name: Zoë")]
    env = os.environ | {"PYTHONIOENCODING": "ascii"}
    assert "Zo\\xeb" in subprocess.check_output(command, env=env, text=True)
