"""The decisions and checks of a package's build. tests/test_packaging.py makes a real one."""

import shutil
import sys

import pytest

from scripts.bundle import BundleError, check, elf
from scripts.bundle.distributions import SHEBANG, find_development_only
from scripts.bundle.variants import choose_variant, read_torch_build

INSTALLED = {
    "product": ["Web_Kit[fast]", "engine; extra == 'engine'", "other; extra == 'other'"],
    "web-kit": ["loop; extra == 'fast'"],
    "plugin": ["shared"],
    "tester": ["loop", "shared", "engine", "other", "colours>=1", "absent"],
    **{name: [] for name in ("loop", "shared", "engine", "other", "colours")},
}


def test_development_tools_go_but_not_what_the_product_or_a_plugin_needs():
    found = find_development_only(INSTALLED, "product[engine]", ["tester==1"])
    assert found == {"tester", "colours", "other"}


def test_a_tool_that_the_user_installed_alone_stays():
    assert not find_development_only(INSTALLED, "product", ["tester", "linter"])


@pytest.mark.parametrize(
    "head", [b"#!/a/bin/python3\n", b"#!/bin/sh\n'''exec' '/a b/python' \"$0\" \"$@\"\n' '''\n"]
)
def test_both_kinds_of_shebang_are_replaced_whole(head):
    assert SHEBANG.match(head + b"import python\n").group() == head


@pytest.mark.parametrize(
    ("text", "build"),
    [("cuda = '12.6'", "cuda12"), ("cuda = None; hip = '7.2'", "rocm"), ("cuda = None", "cpu")],
)
def test_torchs_build_is_read_from_its_version_file(tmp_path, text, build):
    (tmp_path / "version.py").write_text(text)
    assert read_torch_build(tmp_path) == build


@pytest.mark.parametrize(
    ("engine", "wanted", "build", "has_gpu", "variant"),
    [
        ("transformers", None, "cuda13", False, "cpu"),
        ("transformers", None, "cuda13", True, "cuda13"),
        ("transformers", None, "rocm", False, "rocm"),
        ("transformers", "cuda13", "cuda13", False, "cuda13"),
        ("transformers", "cpu", "cuda13", True, "cpu"),
        ("vllm", None, "cuda13", False, "cuda13"),
    ],
)
def test_the_variant(engine, wanted, build, has_gpu, variant):
    assert choose_variant(engine, wanted, build, has_gpu) == variant


def test_a_variant_is_never_made_from_another_gpus_torch():
    with pytest.raises(BundleError, match="cuda13 build"):
        choose_variant("transformers", "cuda12", "cuda13", False)


def test_the_builders_path_is_found_in_a_binary_file(tmp_path):
    (tmp_path / "a.pyc").write_bytes(b"\0\xff/lib/a.py")
    check.check_paths(tmp_path, tmp_path / "site-packages")
    (tmp_path / "b.pyc").write_bytes(b"\0\xff" + sys.prefix.encode() + b"/lib/b.py")
    with pytest.raises(BundleError, match=r"b\.pyc holds the builder's path"):
        check.check_paths(tmp_path, tmp_path / "site-packages")


@pytest.mark.skipif(sys.platform != "linux" or not shutil.which("cc"), reason="needs Linux and cc")
@pytest.mark.parametrize(
    ("name", "is_carried", "complaint"),
    [
        ("libcublas.so.13", True, "holds the GPU library"),
        ("libcublas.so.13", False, "needs libcublas"),
        ("libother.so.1", False, "needs libother"),
    ],
)
def test_a_gpu_library_or_a_missing_one_fails_the_check(tmp_path, name, is_carried, complaint):
    (source := tmp_path / "a.c").write_text("int a;")
    compile = ("cc", "-shared", "-Wl,--no-as-needed", source)
    elf.run(*compile, f"-Wl,-soname,{name}", "-o", tmp_path / name)
    elf.run(*compile, tmp_path / name, "-o", tmp_path / "module.abi3.so")
    if not is_carried:
        (tmp_path / name).unlink()
    with pytest.raises(BundleError, match=complaint):
        check.check_libraries(tmp_path)
