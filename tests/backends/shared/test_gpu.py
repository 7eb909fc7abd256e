import os
import subprocess
from types import SimpleNamespace

import pytest

from enginebay import backends
from enginebay.backends.shared import gpu
from enginebay.backends.shared.gpu import NvidiaGpu, TorchBuild
from enginebay.common.config.schema import Settings
from tests.harness import RUN_SH

CUDA_13 = {"version": "2.15.0", "cuda": "13.2"}
WORKING = CUDA_13 | {"sees_gpu": True, "oldest_capability": 7.5}


def card(driver, capability):
    return NvidiaGpu("Card", "1 MiB", "2 MiB", driver, capability)


@pytest.mark.parametrize(
    ("found", "build", "engine", "words"),
    [
        (card("580.1", "9.0"), {"version": "2.15.0+cpu"}, "transformers", "without CUDA; run"),
        (card("550.54.15", "8.9"), CUDA_13, "transformers", "driver of 580, not 550.54.15"),
        (card("550.54.15", "8.9"), CUDA_13, "vllm", "or use the transformers engine"),
        (card("580.1", "6.1"), WORKING, "transformers", "no kernels for compute capability 6.1"),
        (card("580.1", "9.0"), CUDA_13, "transformers", "CUDA finds no device"),
    ],
)
def test_the_cause_and_the_fix_are_named(found, build, engine, words):
    assert words in gpu.explain_nvidia(found, TorchBuild(**build), engine)


@pytest.mark.parametrize("capability", ["7.5", "12.0", "[N/A]"])
def test_a_gpu_that_works_needs_no_words(capability):
    assert gpu.explain_nvidia(card("580.1", capability), TorchBuild(**WORKING), "vllm") is None


def test_an_amd_card():
    assert "install ROCm" in gpu.explain_amd(TorchBuild(**CUDA_13), "transformers")
    assert "/dev/kfd" in gpu.explain_amd(TorchBuild(version="2", hip="7.2"), "transformers")
    assert gpu.explain_amd(TorchBuild(version="2", hip="7.2", sees_gpu=True), "vllm") is None


def test_in_a_package_the_fix_is_another_variant(tmp_path, monkeypatch):
    monkeypatch.setattr(gpu, "VARIANT_FILE", tmp_path)
    build = TorchBuild(version="2.15.0+cpu")
    assert "cuda12 package" in gpu.explain_nvidia(card("580.1", "9.0"), build, "transformers")
    assert "rocm package" in gpu.explain_amd(build, "transformers")


@pytest.fixture
def unusable_gpu(tmp_path, monkeypatch):
    """nvidia-smi lists a card that torch cannot see, whatever this machine has."""
    program, line = tmp_path / "nvidia-smi", "RTX 4090, Ada, 100 MiB, 200 MiB, 470.1"
    program.write_text(f"#!/bin/sh\ncase $1 in *=compute_cap) echo 8.9 ;; *) echo '{line}' ;; esac")
    program.chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    for name in gpu.HIDING_VARIABLES:
        monkeypatch.setenv(name, "99")


def test_a_gpu_hidden_on_purpose_is_no_problem(unusable_gpu, monkeypatch):
    assert gpu.find_nvidia_gpus()[0].capability == "8.9"
    assert "cannot use this machine's RTX 4090, Ada" in gpu.explain_unusable_gpu("transformers")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert gpu.explain_unusable_gpu("transformers") is None


@pytest.mark.long
def test_doctor_warns_of_it(unusable_gpu):
    report = subprocess.check_output([RUN_SH, "doctor"], text=True)
    assert "RTX 4090, Ada, 100 MiB free of 200 MiB, driver 470.1" in report
    assert "warning: torch" in report


@pytest.mark.parametrize(("engine_args", "num_warnings"), [({}, 1), ({"device": "cpu"}, 0)])
async def test_a_load_that_ends_on_the_cpu_says_why(
    unusable_gpu, monkeypatch, caplog, engine_args, num_warnings
):
    async def start(config):
        return SimpleNamespace(info=SimpleNamespace(device="cpu"))

    monkeypatch.setattr(backends, "_start", start)
    config = SimpleNamespace(engine="transformers", engine_args=engine_args, settings=Settings())
    await backends.start_engine(config)
    assert caplog.text.count("running on the CPU, as torch") == num_warnings
