"""One server, holding one model at a time. Tests are grouped so that each model loads once."""

import contextlib

import pytest

from enginebay.common.config.engines import ENGINE_TABLE
from enginebay.common.engine import Feature
from enginebay.services.localai.client import free_address
from tests.checkpoints import GRANITE, SMOLLM, SMOLVLM, fetch
from tests.conformance.reference import Reference
from tests.harness import run_server

TOKEN = "conformance"
CONTEXT = 512
SMALL_IMAGES = {"size": {"longest_edge": 512}}
MODEL_FIXTURES = ("smollm", "granite", "smolvlm")
MODULE_FEATURES = {
    "test_embedding": Feature.EMBED,
    "test_rerank": Feature.RERANK,
    "test_entities": Feature.CLASSIFY_TOKENS,
}


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    def group(item):
        uses = [name in item.fixturenames for name in MODEL_FIXTURES]
        return [*uses, True].index(True), item.get_closest_marker("unloads") is not None

    places = [i for i, item in enumerate(items) if item.nodeid.startswith("tests/conformance/")]
    engine = config.getoption("--engine")
    for item in (items[i] for i in places):
        # `make test` has time for one model, and so has CI on each other engine.
        if "smollm" not in item.fixturenames:
            item.add_marker(pytest.mark.long)
        if (feature := MODULE_FEATURES.get(item.path.stem)) in ENGINE_TABLE[engine].lacks:
            item.add_marker(pytest.mark.skip(f"{engine} does not support {feature}"))
    for place, item in zip(places, sorted((items[i] for i in places), key=group), strict=True):
        items[place] = item


@pytest.fixture(scope="package")
def load(engine):
    """`load(model, **ModelOptions fields)` gives the server, with that model in float32."""
    server = None

    def load_model(model, engine_args=None, **fields):
        nonlocal server
        if server is None or server.process.poll() is not None:
            http = free_address()
            arguments = "--router", "--http", http
            server = stack.enter_context(run_server(*arguments, engine=engine, token=TOKEN))
            server.http_url, server.token = f"http://{http}", TOKEN
        try:
            server.load_model(
                model, engine_args, **{"ModelFile": fetch(model), "DType": "float32"} | fields
            )
        except Exception as error:
            error.add_note(f"The server's log ends:\n{server.log[-4000:]}")
            raise
        return server

    with contextlib.ExitStack() as stack:
        yield load_model


@pytest.fixture
def smollm(load):
    return load(SMOLLM, MaxModelLen=CONTEXT)


@pytest.fixture
def granite(load):
    # What LocalAI injects for a backend named vllm must load everywhere.
    injected = {"enable_prefix_caching": True, "enable_chunked_prefill": True}
    return load(GRANITE, injected, ContextSize=4096, MaxModelLen=2048, SwapSpace=4)


@pytest.fixture
def smolvlm(load):
    return load(SMOLVLM, {"mm_processor_kwargs": SMALL_IMAGES}, MaxModelLen=2048)


@pytest.fixture(scope="package")
def reference():
    return Reference(SMOLLM)
