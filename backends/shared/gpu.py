"""Explains why torch cannot use a GPU that the machine has. Otherwise it would go unnoticed.

install.sh runs this module, which prints the reason and fails if there is one.
"""

import contextlib
import os
import shutil
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

AMD_DEVICE = Path("/dev/kfd")
DEVICES = (AMD_DEVICE, *map(Path, ("/dev/nvidiactl", "/dev/dxg", "/dev/nvhost-gpu")))
"""AMD's, and NVIDIA's on Linux, under WSL and on Jetson."""
VARIANT_FILE = Path(sys.prefix, "variant")
"""Only a package has this file. It has no install.sh, so its fix is another variant."""
HIDING_VARIABLES = ("CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES")
OLDEST_DRIVERS = {"12": 525, "13": 580}
"""The oldest NVIDIA driver for each major version of CUDA."""


@dataclass(frozen=True, slots=True)
class NvidiaGpu:
    name: str
    free_memory: str
    total_memory: str
    driver: str
    capability: str = "[N/A]"


@dataclass(frozen=True, slots=True, kw_only=True)
class TorchBuild:
    version: str
    cuda: str | None = None
    hip: str | None = None
    sees_gpu: bool = False
    oldest_capability: float = 0.0
    """The oldest NVIDIA compute capability that this build has kernels for."""


def may_have_gpu() -> bool:
    """Whether there is an NVIDIA or AMD driver. Asking torch would take seconds."""
    return any(map(Path.exists, DEVICES)) or shutil.which("nvidia-smi") is not None


def find_nvidia_gpus() -> list[NvidiaGpu]:
    """List the GPUs, of which there are none without a driver. A broken driver raises `OSError`."""
    try:
        lines = _ask_the_driver("name,memory.free,memory.total,driver_version")
    except FileNotFoundError:
        return []
    rows = [row for line in lines if len(row := line.rsplit(", ", 3)) == 4]
    with contextlib.suppress(OSError):  # An old driver does not know this field.
        for row, capability in zip(rows, _ask_the_driver("compute_cap"), strict=False):
            row.append(capability)
    return [NvidiaGpu(*row) for row in rows]


def explain_unusable_gpu(engine: str) -> str | None:
    """The cause and the fix, or None if all is well. It imports torch only if there is a GPU."""
    if any(os.environ.get(name) in ("", "-1") for name in HIDING_VARIABLES):
        return None
    try:
        gpus = find_nvidia_gpus()
    except OSError as error:
        return f"this machine has an NVIDIA driver, but {error}"
    if not (gpus or AMD_DEVICE.exists()) or (build := _read_torch_build()) is None:
        return None
    return explain_nvidia(gpus[0], build, engine) if gpus else explain_amd(build, engine)


def explain_nvidia(gpu: NvidiaGpu, build: TorchBuild, engine: str) -> str | None:
    is_package = VARIANT_FILE.exists()
    reinstall = "install another package" if is_package else f"run ./install.sh {engine} again"
    if engine == "transformers":
        older = f"{reinstall} for a CUDA 12 build"
    else:
        older = "use the transformers engine, which has a CUDA 12 build"
    needed = OLDEST_DRIVERS.get((build.cuda or "").partition(".")[0], 0)
    if build.cuda is None:
        fix = "install the cuda13 or cuda12 package" if is_package else reinstall
        cause = f"it was built without CUDA; {fix}"
    elif _number(gpu.capability) < build.oldest_capability:
        cause = f"it has no kernels for compute capability {gpu.capability}; {older}"
    elif build.sees_gpu:
        return None
    elif _number(gpu.driver.partition(".")[0]) < needed:
        cause = f"CUDA {build.cuda} needs a driver of {needed}, not {gpu.driver}; update the driver"
        cause += f", or {older}" if needed > OLDEST_DRIVERS["12"] else ""
    else:
        cause = "CUDA finds no device; check CUDA_VISIBLE_DEVICES and the access to /dev/nvidia*"
    return f"torch {build.version} cannot use this machine's {gpu.name}: {cause}"


def explain_amd(build: TorchBuild, engine: str) -> str | None:
    if build.sees_gpu:
        return None
    if build.hip:
        cause = f"ROCm finds no device; check that it supports the card, and access to {AMD_DEVICE}"
    elif engine == "transformers":
        fix = "the rocm package" if VARIANT_FILE.exists() else "ROCm, and run ./install.sh again"
        cause = f"it was built without ROCm; install {fix}"
    else:
        cause = f"it was built without ROCm; give a ROCm build to ./install.sh {engine} --python"
    return f"torch {build.version} cannot use this machine's AMD GPU: {cause}"


def _ask_the_driver(fields: str) -> list[str]:
    command = ["nvidia-smi", f"--query-gpu={fields}", "--format=csv,noheader"]
    try:
        result = subprocess.run(command, capture_output=True, text=True, timeout=20, check=True)
    except subprocess.SubprocessError as error:
        raise OSError("nvidia-smi fails; run it to see why") from error
    return result.stdout.splitlines()


def _read_torch_build() -> TorchBuild | None:
    try:
        import torch
    except ImportError:
        return None
    # Such as "sm_75" and "sm_90a". The list is empty unless torch sees a GPU.
    capabilities = [
        int(name.removeprefix("sm_").rstrip("af")) / 10
        for name in torch.cuda.get_arch_list()
        if name.startswith("sm_")
    ]
    return TorchBuild(
        version=str(torch.__version__),
        cuda=torch.version.cuda,
        hip=torch.version.hip,
        sees_gpu=torch.cuda.is_available(),
        oldest_capability=min(capabilities, default=0.0),
    )


def _number(text: str) -> float:
    """nvidia-smi writes [N/A] for what it does not know, which must not pass for an old card."""
    return float(text) if text.replace(".", "", 1).isdecimal() else float("inf")


if __name__ == "__main__":
    if problem := explain_unusable_gpu(sys.argv[1]):
        sys.stdout.write(f"{problem}\n")
        sys.exit(1)
