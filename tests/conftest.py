import contextlib
import os
import signal
from pathlib import Path

import pytest

from enginebay.backends import ENGINES
from tests.skips import pytest_make_collect_report, pytest_runtest_makereport  # noqa: F401

# A server that is started with a model would otherwise outlive a test run that is killed.
os.environ["LOCALAI_BACKEND_PARENT_WATCH"] = "on"
# Tiny models would fill the user's own cache with entries that nothing reads again.
os.environ["ENGINEBAY_CACHE_DIR"] = str(
    Path(__file__).parent.parent / ".pytest_cache" / "enginebay"
)
os.environ["ENGINEBAY_CACHE_BYTES"] = str(1 << 30)
# A shell's background job ignores SIGINT, and so would each process that a test interrupts.
signal.signal(signal.SIGINT, signal.default_int_handler)

with contextlib.suppress(ImportError):  # vLLM's environment runs some tests, and lacks it.
    from hypothesis import HealthCheck, settings

    # No test may fail on time: coverage and a busy machine both slow them severalfold.
    settings.register_profile(
        "untimed", deadline=None, derandomize=True, suppress_health_check=[HealthCheck.too_slow]
    )
    settings.load_profile("untimed")


def pytest_addoption(parser):
    parser.addoption(
        "--engine",
        choices=ENGINES,
        default="transformers",
        help="the engine that the conformance suite runs on",
    )
    parser.addoption("--device", default="cpu", help="for the embedded engine's own tests")


@pytest.fixture(scope="session")
def engine(request):
    return request.config.getoption("--engine")
