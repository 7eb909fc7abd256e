import pytest

from tests.checkpoints import GRANITE, fetch
from tests.harness import run_server


@pytest.fixture(scope="session")
def tokenizer_only():
    """A folder that the scripted engine can load."""
    return fetch(GRANITE, weights=False)


@pytest.fixture(scope="package")
def server(tokenizer_only):
    """The scripted engine, with hermes calls and a thinking block."""
    with run_server() as server:
        options = ["reasoning_format:think", "max_requests:300"]
        server.load_model("granite", ModelFile=tokenizer_only, Options=options)
        yield server
