"""Takes the GPU code out of the CPU variant.

torch's CPU build has none, but it comes only from PyTorch's own index. Where that is out of reach,
the environment has the CUDA build, whose CPU libraries link to gigabytes of NVIDIA's. They are
relinked to one small library instead, which defines the same symbols: it counts no devices, and
raises an error from any call that needs one. The CPU kernels are not touched.
"""

import logging
import re
import shutil
import tempfile
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path

from . import elf
from .distributions import SITE_PACKAGES
from .variants import read_torch_build

log = logging.getLogger("package")

GPU_LIBRARY = re.compile(
    r"lib(cu(da|blas|dnn|fft|file|pti|rand|solver|sparse)|nccl|nv(jpeg|rtc|shmem|JitLink)"
    r"|(torch|c10|caffe2)_(cuda|nv)|bitsandbytes_(cuda|rocm|xpu))"
)
STAND_IN = "libnogpu.so"
# These are called on a machine with no GPU too: as a library loads, or to ask for the devices.
RETURNS_ZERO = re.compile(r"__cuda(Register|Unregister).*|_ZN3c104cuda12device_countEv")
# torch's Python binding stores a hook for NCCL in the variable that this one returns.
RETURNS_VARIABLE = "_ZN4c10d15get_gil_checkerEv"
# The binding also constructs NCCL's options, as a default argument whose type alone is read.
INERT_CONSTRUCTOR = re.compile(r"_ZN4c10d.*ProcessGroupNCCL7OptionsC[12]Eb")
# The profiler and the like ask CUDA's C libraries, which answer with a status and never throw.
RETURNS_ERROR = re.compile(r"cu(da|pti)(?!Get(Error|Result)String)[A-Z].*")
PRELUDE = """
extern void throw_runtime_error(const char *) __asm__("_ZSt21__throw_runtime_errorPKc");
extern const void *class_type_info[] __asm__("_ZTVN10__cxxabiv117__class_type_infoE");
static long nothing(void) { return 0; }
static const void *inert_type[] = {class_type_info + 2, "5Inert"};
static const void *inert_vtable[16] = {0, inert_type, [2 ... 15] = nothing};
"""
AS_IN_A_CPU_BUILD = """
# Added by Enginebay's cpu package, which leaves out the CUDA libraries.
torch._C._has_cuda = torch._C._has_cudnn = False
del torch._C._cuda_getDeviceCount
"""
NO_DEVICE = 100
"""cudaErrorNoDevice."""


def remove_gpu_code(site_packages: Path) -> None:
    torch = site_packages / "torch"
    binaries = elf.find_binaries(site_packages)
    removed = [binary for binary in binaries if GPU_LIBRARY.match(binary.name)]
    for binary in removed:
        binary.unlink()
    # Only for compiling extensions, which the embedded engine does not do on a CPU.
    shutil.rmtree(torch / "include", ignore_errors=True)
    # A fifth of this library is the names of its private functions.
    elf.run("strip", "--strip-unneeded", torch / "lib" / "libtorch_cpu.so")
    if read_torch_build(torch) == "cpu":
        return

    log.info("This torch is a CUDA build: relinking it without the GPU libraries")
    kept = [binary for binary in binaries if binary not in removed]
    dependents = {binary: names for binary in kept if (names := _gpu_libraries_of(binary))}
    # Only beside the originals does the loader still find the GPU libraries.
    originals = [SITE_PACKAGES / binary.relative_to(site_packages) for binary in dependents]
    build_stand_in(originals, torch / "lib" / STAND_IN)
    for binary, names in dependents.items():
        relink(binary, names)
    _declare_cpu_only(torch)


def _declare_cpu_only(torch: Path) -> None:
    """Make torch's Python code, and the libraries that ask it, take the paths of a CPU build."""
    with (torch / "cuda" / "__init__.py").open("a") as module:
        module.write(AS_IN_A_CPU_BUILD)
    version = torch / "version.py"
    text = re.sub(r"(?m)^(cuda\b.*=).*", r"\1 None", version.read_text())
    version.write_text(re.sub(r"\+cu\d+", "+cpu", text))


def build_stand_in(dependents: list[Path], target: Path) -> None:
    """Compile a library with each symbol that `dependents` can only get from a GPU library."""
    libraries = {path for each in dependents for path in elf.resolve_needed(each).values()}
    from_gpu: dict[str, bool] = {}
    from_others: dict[str, bool] = {}
    for library in {path.resolve() for path in libraries}:
        is_gpu = GPU_LIBRARY.match(library.name)
        (from_gpu if is_gpu else from_others).update(elf.read_exports(library))
    imports = {n: version for each in dependents for n, version in elf.read_imports(each).items()}
    missing = {n: imports[n] for n in sorted(imports) if n in from_gpu and n not in from_others}

    with tempfile.TemporaryDirectory() as scratch:
        source, versions = Path(scratch, "nogpu.c"), Path(scratch, "versions")
        source.write_text(PRELUDE + "\n".join(_define(name, from_gpu[name]) for name in missing))
        versions.write_text(_version_script(missing))
        flags = ("-shared", "-fPIC", "-fexceptions", "-s", f"-Wl,-soname,{STAND_IN}")
        libstdcxx = "-l:libstdc++.so.6"
        elf.run("cc", *flags, f"-Wl,--version-script,{versions}", source, libstdcxx, "-o", target)


def relink(binary: Path, gpu_libraries: list[str]) -> None:
    replacements = [word for name in gpu_libraries for word in ("--replace-needed", name, STAND_IN)]
    elf.run("patchelf", *replacements, binary)


def _gpu_libraries_of(binary: Path) -> list[str]:
    return list(filter(GPU_LIBRARY.match, elf.read_linkage(binary).needed))


def _define(symbol: str, is_function: bool) -> str:
    """The C definition that stands in for a symbol of a GPU library."""
    if symbol.startswith("_ZTI"):  # pybind11 reads a class's name from its typeinfo, at import.
        return f'const void *{symbol}[] = {{class_type_info + 2, "{symbol[4:]}"}};'
    if not is_function:
        return f"void *{symbol}[64];"
    if RETURNS_ZERO.fullmatch(symbol):
        return f"long {symbol}(void) {{ return 0; }}"
    if symbol == RETURNS_VARIABLE:
        return f"void *{symbol}(void) {{ static void *variable[64]; return variable; }}"
    if INERT_CONSTRUCTOR.fullmatch(symbol):
        return f"void {symbol}(const void **self) {{ self[0] = inert_vtable + 2; self[1] = 0; }}"
    if RETURNS_ERROR.fullmatch(symbol):
        return f"int {symbol}(void) {{ return {NO_DEVICE}; }}"
    message = f"Enginebay's cpu package has no GPU code, but {symbol} was called"
    return f'void {symbol}(void) {{ throw_runtime_error("{message}"); }}'


def _version_script(symbols: Mapping[str, str]) -> str:
    """The loader insists on the symbol versions that the real libraries had."""
    by_version: defaultdict[str, str] = defaultdict(str)
    for name, version in symbols.items():
        if version:
            by_version[version] += f"{name}; "
    nodes = (f"{version} {{ {names}}};\n" for version, names in by_version.items())
    return "".join(nodes) or "{ *; };"
