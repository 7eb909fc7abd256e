"""Which build of torch install.sh asks for, with stand-ins for uv and nvidia-smi."""

import os
import shutil
import subprocess
from pathlib import Path

import pytest

from tests.harness import ROOT

# Its environment has a Python that succeeds at everything, and PyTorch's index may be made to fail.
UV = """
echo "$*" >>"$CALLS"
case $* in
  --version) echo "uv ${UV_RELEASE:-0.13.0}" ;;
  venv*) mkdir -p "${!#}/bin" && for n in python enginebay; do cp "$TRUE" "${!#}/bin/$n"; done ;;
  *--dry-run*) [[ -z $INDEX_IS_DOWN ]] ;;
esac
"""


def write_program(path, body):
    path.write_text(f"#!/usr/bin/env bash\n{body}\n")
    path.chmod(0o755)


@pytest.fixture
def install(tmp_path):
    for pattern in ("*.sh", "scripts/*.sh", "backends/*/*.txt", "backends/*/install.env"):
        for path in ROOT.glob(pattern):
            (tmp_path / path.relative_to(ROOT)).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(path, tmp_path / path.relative_to(ROOT))
    (tools := tmp_path / "tools").mkdir()
    write_program(tools / "uv", UV)
    write_program(tools / "succeed", "")
    write_program(tools / "python3", "echo python3")

    def install(gpu, *args, **variables):
        write_program(tools / "nvidia-smi", f"echo '{gpu}'" if gpu else "exit 1")
        (calls := tmp_path / "calls").write_text("")
        path = f"{tools}:{os.environ['PATH']}"
        env = {"PATH": path, "CALLS": calls, "TRUE": tools / "succeed"} | variables
        done = subprocess.run(
            [tmp_path / "install.sh", *args], env=env, capture_output=True, text=True
        )
        done.installs = [
            line
            for line in calls.read_text().splitlines()
            if line.startswith("pip install") and "--dry-run" not in line
        ]
        return done

    return install


@pytest.mark.skipif(os.uname().sysname != "Linux", reason="only Linux has builds to choose from")
class TestTorchBuild:
    @pytest.mark.skipif(Path("/dev/kfd").exists(), reason="this machine has an AMD GPU")
    def test_without_a_gpu_it_is_the_small_one(self, install):
        assert "--torch-backend cpu" in install(None).installs[0]

    def test_a_current_driver_takes_the_default(self, install):
        done = install("580.65.06, 9.0")
        assert done.returncode == 0, done.stderr
        assert not any("--torch-backend" in call or "--override" in call for call in done.installs)

    @pytest.mark.parametrize("gpu", ["550.54.15, 8.9", "580.65.06, 6.1"], ids=["driver", "card"])
    def test_old_hardware_takes_the_last_release_for_cuda_12(self, install, gpu):
        torch, rest = install(gpu).installs
        assert "--torch-backend cu126" in torch
        assert all("--override backends/transformers/cuda12.txt" in call for call in (torch, rest))

    def test_an_index_out_of_reach_is_said_and_the_default_taken(self, install):
        done = install("550.54.15, 8.9", INDEX_IS_DOWN="1")
        (only,) = done.installs
        assert "cu126 build is out of reach" in done.stderr and "--override" not in only

    def test_the_users_choice_wins_or_fails(self, install):
        assert "--torch-backend xpu" in install("580.1, 9.0", UV_TORCH_BACKEND="xpu").installs[0]
        done = install("580.1, 9.0", UV_TORCH_BACKEND="xpu", INDEX_IS_DOWN="1")
        assert done.returncode == 1 and "UV_TORCH_BACKEND" in done.stderr

    @pytest.mark.parametrize(
        ("variant", "backend"), [("cpu", "cpu"), ("cuda12", "cu126"), ("rocm", "rocm7.2")]
    )
    def test_a_variant_ignores_the_machine_and_its_environment(self, install, variant, backend):
        done = install("580.1, 9.0", "--variant", variant, UV_TORCH_BACKEND="xpu")
        assert done.returncode == 0, done.stderr
        assert f"--torch-backend {backend}" in done.installs[0]
        assert all(f".venvs/transformers-{variant} " in call for call in done.installs)

    def test_the_gguf_variant_takes_no_torch(self, install):
        (only,) = install("580.1, 9.0", "--variant", "gguf").installs
        assert "--constraint backends/transformers/requirements.txt" in only

    def test_a_variant_that_cannot_be_had_is_refused(self, install):
        for args, cause in (
            (("--variant", "cuda12"), "the cuda12 variant needs it"),
            (("--variant", "gpu"), "choose from cpu"),
            (("vllm", "--variant", "cpu"), "its one variant is cuda13"),
        ):
            done = install(None, *args, INDEX_IS_DOWN="1")
            assert done.returncode == 1 and cause in done.stderr

    def test_a_second_run_replaces_only_a_torch_that_cannot_use_the_gpu(self, install, tmp_path):
        install("580.1, 9.0")
        programs = tmp_path / ".venvs/transformers/bin"
        (programs / "torchrun").touch()
        assert len(install("580.1, 9.0").installs) == 1
        write_program(
            programs / "python", '[[ $* != *shared.gpu* ]] || { echo "no CUDA"; exit 1; }'
        )
        done = install("580.1, 9.0")
        assert "--reinstall-package torch" in done.installs[0]
        assert "Warning: no CUDA" in done.stderr


@pytest.mark.parametrize(
    ("engine", "release", "flag", "is_given"),
    [
        ("trtllm", "0.13.0", "--torch-backend cu130", True),
        ("sglang", "0.11.4", "--prerelease allow", True),
        ("sglang", "0.12.0", "--prerelease", False),
    ],
)
def test_an_engine_brings_its_own_flags(install, engine, release, flag, is_given):
    done = install("550.1, 9.0", engine, UV_RELEASE=release)
    assert (flag in done.installs[0]) == is_given
    assert "a driver of 580 or later" in done.stderr


def test_an_unknown_engine_is_refused_with_the_list(install):
    done = install(None, "vlm")
    assert done.returncode == 1 and "sglang transformers trtllm vllm" in done.stderr
