import os
import subprocess
import sys

from tests.harness import ROOT

TESTS = """
import pytest
def test_listed(): pytest.skip("LOCALAI_BIN is not set")
def test_unlisted(): pytest.importorskip("a_missing_package")
@pytest.mark.skipif(True, reason="a whim")
def test_marked(): pass
@pytest.mark.xfail
def test_known_fault(): assert False
"""


def test_only_listed_skips_pass_in_ci(tmp_path):
    (tmp_path / "test_some.py").write_text(TESTS)
    (tmp_path / "test_all.py").write_text("import pytest; pytest.importorskip('a_missing_package')")
    command = [
        sys.executable,
        "-m",
        "pytest",
        "-p",
        "tests.skips",
        "--continue-on-collection-errors",
    ]
    env = os.environ | {"ENGINEBAY_TEST_STRICT": "1", "PYTHONPATH": str(ROOT)}
    env["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = "1"
    result = subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True)
    assert "1 failed, 1 skipped, 1 xfailed, 2 errors" in result.stdout
