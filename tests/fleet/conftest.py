"""Every test here has the marker `fleet`, and runs only where no other machine can call."""

from pathlib import Path

import psutil
import pytest

from tests.fleet.support import save_llama


@pytest.hookimpl(tryfirst=True)  # Before -m selects.
def pytest_collection_modifyitems(items):
    for item in items:
        if item.path.is_relative_to(Path(__file__).parent):
            item.add_marker(pytest.mark.fleet)


@pytest.fixture(scope="session", autouse=True)
def _only_loopback():
    if [name for name, each in psutil.net_if_stats().items() if each.isup] != ["lo"]:
        pytest.skip("needs a network namespace that has only loopback; run `make test-fleet`")


@pytest.fixture(scope="session")
def llama(tmp_path_factory):
    return save_llama(tmp_path_factory.mktemp("llama"))
