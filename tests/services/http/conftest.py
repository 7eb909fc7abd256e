import pytest

from tests.checkpoints import GRANITE, fetch
from tests.services.http.support import run_http


@pytest.fixture(scope="package")
def server():
    model = "--model", fetch(GRANITE, weights=False), "--name", "m"
    options = "-o", "reasoning_format:think", "-o", "max_model_len:4096", "-o", "max_requests:8"
    flags = "--max-message-mib", "1", "--cors-origin", "https://app.example"
    with run_http(*model, *options, *flags) as server:
        yield server


@pytest.fixture
def client(server):
    return server.openai
