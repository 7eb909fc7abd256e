import os
from pathlib import Path

import pytest

from enginebay.backends import ENGINES

# A server that is started with a model would otherwise outlive a test run that is killed.
os.environ["LOCALAI_BACKEND_PARENT_WATCH"] = "on"
# Tiny models would fill the user's own cache with entries that nothing reads again.
os.environ["ENGINEBAY_CACHE_DIR"] = str(
    Path(__file__).parent.parent / ".pytest_cache" / "enginebay"
)
os.environ["ENGINEBAY_CACHE_BYTES"] = str(1 << 30)


def pytest_addoption(parser):
    parser.addoption(
        "--engine",
        choices=ENGINES,
        default="transformers",
        help="the engine that the conformance suite runs on",
    )


@pytest.fixture(scope="session")
def engine(request):
    return request.config.getoption("--engine")
