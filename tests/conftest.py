import os

import pytest

from enginebay.backends import ENGINES

# A server that is started with a model would otherwise outlive a test run that is killed.
os.environ["LOCALAI_BACKEND_PARENT_WATCH"] = "on"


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
