"""The kernels that this CPU cannot run give what its own do, which other tests have checked.

ARM runs under qemu-user, and AVX-512 BF16's one instruction is emulated. The native build runs
under the address and undefined-behaviour sanitizers.
"""

import platform
import runpy
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest

from enginebay.backends.transformers.native.library import supported_variants
from enginebay.backends.transformers.weights.tensor import Format
from tests.harness import ROOT

pytestmark = pytest.mark.long

HERE = Path(__file__).parent
SETUP = runpy.run_path(str(ROOT / "setup.py"))
SOURCES = ROOT / SETUP["SOURCES"]
CROSS_COMPILER = "aarch64-linux-gnu-gcc"
# Quantized inputs round differently once a sum differs in its last place.
TOLERANCES = {each: 2e-2 for each in Format if each not in (Format.I8, Format.BF16_DOT)}
TOLERANCES |= {Format.F32: 1e-5, Format.F16: 1e-3, Format.BF16: 1e-3, Format.Q8_0: 1e-3}


def run(folder, compiler, flags, runner=(), formats=TOLERANCES):
    command = [
        compiler,
        *SETUP["FLAGS"].split(),
        *flags.split(),
        "-Wall",
        "-Werror",
        f"-I{SOURCES}",
    ]
    command += [HERE / "exercise.c", *SOURCES.glob("*.c"), "-lm", "-o", folder / "exercise"]
    subprocess.run(command, check=True)
    command = [*runner, folder / "exercise", *(str(int(format)) for format in formats)]
    output = subprocess.check_output(command, env={"ASAN_OPTIONS": "detect_leaks=0"})
    return dict(
        zip(formats, np.frombuffer(output, np.float32).reshape(len(formats), -1), strict=True)
    )


def relative_error(actual, expected):
    return np.linalg.norm(actual - expected) / np.linalg.norm(expected)


@pytest.fixture(scope="module")
def native(tmp_path_factory):
    flags = SETUP["VARIANTS"][platform.machine()][supported_variants()[-1]]
    flags += " -O1 -DUNROLL= -fsanitize=address,undefined -fno-sanitize-recover=all"
    return run(tmp_path_factory.mktemp("native"), "cc", flags)


@pytest.mark.skipif(
    not (shutil.which(CROSS_COMPILER) and shutil.which("qemu-aarch64")),
    reason=f"needs {CROSS_COMPILER} and qemu-user",
)
@pytest.mark.parametrize(("variant", "cpu"), [("neon", "cortex-a53"), ("neon_dot", "neoverse-n1")])
def test_arm(native, tmp_path, variant, cpu):
    qemu = [shutil.which("qemu-aarch64"), "-cpu", cpu]
    results = run(tmp_path, CROSS_COMPILER, f"-static {SETUP['ARM'][variant]}", qemu)
    for format, tolerance in TOLERANCES.items():
        assert relative_error(results[format], native[format]) < tolerance, format.name


@pytest.mark.skipif("avx512" not in supported_variants(), reason="needs AVX-512")
def test_the_bfloat16_dot_product(native, tmp_path):
    flags = f"{SETUP['X86']['avx512']} -O1 -DUNROLL= -include {HERE / 'emulate_bf16.h'}"
    results = run(tmp_path, "cc", flags, formats=[Format.F32, Format.F16, Format.BF16_DOT])
    assert 1e-4 < relative_error(results[Format.BF16_DOT], native[Format.BF16]) < 2e-2
