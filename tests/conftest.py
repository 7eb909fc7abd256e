import pytest

from enginebay.backends import ENGINES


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
