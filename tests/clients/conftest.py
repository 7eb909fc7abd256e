"""Real clients against `serve MODEL` with no other settings.

The official clients run in `make test`. The check_*.py files need the frameworks' environment,
which `make test-clients` builds.
"""

import contextlib
import os

import openai
import pytest

from enginebay.services.localai.client import free_address, spawned
from tests.checkpoints import GRANITE, fetch
from tests.harness import RUN_SH, wait_until

os.environ |= {
    "OPENAI_AGENTS_DISABLE_TRACING": "1",
    "LANGSMITH_TRACING": "false",
    "PYDANTIC_AI_NO_BANNER": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "HF_DATASETS_OFFLINE": "1",
    "HF_UPDATE_DOWNLOAD_COUNTS": "0",
}


@contextlib.contextmanager
def serving(model):
    """The URL of a server that has loaded `model`."""

    fetch(model)
    address = free_address()
    client = openai.OpenAI(base_url=f"http://{address}/v1", api_key="none", max_retries=0)

    def is_loaded():
        assert process.poll() is None, "the server exited"
        with contextlib.suppress(openai.APIConnectionError):
            return client.models.list().data

    with client, spawned([RUN_SH, "serve", model, "--port", address.partition(":")[2]]) as process:
        wait_until(is_loaded, timeout=300)
        yield f"http://{address}"


@pytest.fixture(scope="package")
def url():
    with serving(GRANITE) as url, pytest.MonkeyPatch.context() as patch:
        # Every client takes these, so none falls back on its vendor's address.
        patch.setenv("OPENAI_BASE_URL", f"{url}/v1")
        patch.setenv("ANTHROPIC_BASE_URL", url)
        patch.setenv("OPENAI_API_KEY", "none")
        patch.setenv("ANTHROPIC_API_KEY", "none")
        yield url
