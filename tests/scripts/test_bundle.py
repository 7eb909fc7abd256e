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
    ("wanted", "build", "variant"),
    [
        (None, "cuda13", "cuda13"),
        (None, "rocm", "rocm"),
        ("cpu", "cpu", "cpu"),
        ("cpu", "cuda13", "cuda13"),
        ("gguf", None, "gguf"),
    ],
)
def test_the_variant_is_that_of_the_torch_inside(wanted, build, variant, caplog):
    assert choose_variant(wanted, build) == variant
    assert ("larger" in caplog.text) == (wanted not in (None, variant))


@pytest.mark.parametrize("wanted", ["cuda12", "gguf"])
def test_a_variant_is_never_made_from_another_gpus_torch(wanted):
    with pytest.raises(BundleError, match="holds the cuda13 one"):
        choose_variant(wanted, "cuda13")


def test_the_builders_path_is_found_in_a_binary_file(tmp_path):
    (tmp_path / "a.pyc").write_bytes(b"\0\xff/lib/a.py")
    check.check_paths(tmp_path, tmp_path / "site-packages")
    (tmp_path / "b.pyc").write_bytes(b"\0\xff" + sys.prefix.encode() + b"/lib/b.py")
    with pytest.raises(BundleError, match=r"b\.pyc holds the builder's path"):
        check.check_paths(tmp_path, tmp_path / "site-packages")


@pytest.mark.skipif(sys.platform != "linux" or not shutil.which("cc"), reason="needs Linux and cc")
def test_a_package_without_torch_needs_its_libraries_and_its_kernels(tmp_path):
    (source := tmp_path / "a.c").write_text("int a;")
    (native := tmp_path / "transformers" / "native").mkdir(parents=True)
    compile = ("cc", "-shared", "-Wl,--no-as-needed", source)
    elf.run(*compile, "-Wl,-soname,libother.so.1", "-o", other := tmp_path / "libother.so.1")
    with pytest.raises(BundleError, match="kernels did not compile"):
        check.check_stands_alone(tmp_path)
    elf.run(*compile, other, "-o", native / "libavx2.so")
    check.check_stands_alone(tmp_path)
    other.unlink()
    with pytest.raises(BundleError, match="needs libother"):
        check.check_stands_alone(tmp_path)
