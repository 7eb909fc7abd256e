"""Builds the CPU kernels: one plain C library for each instruction set. The rest is pyproject.toml.

The libraries are loaded with cffi, so they need no Python headers and suit every Python. They are
optional: without a C compiler the install succeeds, and the embedded engine runs on torch.
"""

import copy
import platform
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

SOURCES = Path("backends/transformers/native/csrc")
# Batch invariance needs each sum taken as it is written, so the compiler may not fuse operations.
FLAGS = "-std=gnu11 -O2 -ftree-vectorize -g0 -ffp-contract=off -fvisibility=hidden -pthread"
AVX2 = "-mavx2 -mfma -mf16c"
AVX512 = f"{AVX2} -mavx512f -mavx512bw -mavx512dq -mavx512vl"
X86 = {
    "avx2": AVX2,
    "avx512": AVX512,
    "avx512_vnni": f"{AVX512} -mavx512vnni",
    "avx512_bf16": f"{AVX512} -mavx512vnni -mavx512bf16",
}
ARM = {"neon": "", "neon_dot": "-march=armv8.2-a+dotprod"}
VARIANTS = {"x86_64": X86, "aarch64": ARM, "arm64": ARM}


class BuildLibraries(build_ext):
    def get_ext_filename(self, fullname: str) -> str:
        return str(Path(*fullname.split("."))) + ".so"

    def build_extensions(self) -> None:
        self.parallel = True
        super().build_extensions()

    def build_extension(self, ext: Extension) -> None:
        """The variants have the same sources, so each needs its own folder of object files."""
        own = copy.copy(self)
        own.build_temp = str(Path(self.build_temp, ext.name))
        build_ext.build_extension(own, ext)


def library(variant: str, flags: str) -> Extension:
    return Extension(
        f"enginebay.backends.transformers.native.lib{variant}",
        sources=sorted(map(str, SOURCES.glob("*.c"))),
        depends=sorted(map(str, SOURCES.glob("*.h"))),
        extra_compile_args=f"{FLAGS} {flags}".split(),
        extra_link_args=["-pthread"],
        libraries=["m"],
        optional=True,
        py_limited_api=True,
    )


def engine_extras() -> dict[str, list[str]]:
    """An extra for each engine's folder, as in `enginebay[vllm]`."""
    files = sorted(Path("backends").glob("*/requirements.txt"))
    return {file.parent.name: file.read_text().splitlines() for file in files}


if __name__ == "__main__":
    setup(
        ext_modules=[library(*each) for each in VARIANTS.get(platform.machine(), {}).items()],
        extras_require=engine_extras(),
        cmdclass={"build_ext": BuildLibraries},
        options={"bdist_wheel": {"py_limited_api": "cp311"}},
    )
