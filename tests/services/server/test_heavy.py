"""No request, however heavy, harms another. `python -m tests.programs.heavy` gives the figures."""

import psutil
import pytest

from tests.harness import raw, run_server, script
from tests.programs import heavy
from tests.programs.heavy import MB
from tests.tiny_models import build_llava

pytestmark = pytest.mark.long

# Health takes under a second. This bound leaves room for a machine that is busy with other work.
HEALTH_SECONDS = 10


def names(inputs):
    return pytest.mark.parametrize("send", inputs, ids=lambda function: function.__name__)


@pytest.fixture(scope="module")
def scripted(tokenizer_only):
    with heavy.target(tokenizer_only) as target:
        yield target


@pytest.fixture(scope="module")
def real(tmp_path_factory):
    with heavy.target(
        build_llava(tmp_path_factory.mktemp("llava")), engine="transformers"
    ) as target:
        target.server.predict(raw("Hi", Tokens=2))
        yield target


def assert_harmless(target, send, max_growth):
    assert heavy.watch(target.server, send(target), max_growth).health_seconds < HEALTH_SECONDS
    assert "Traceback" not in target.server.log


@names(heavy.TEXT_INPUTS)
def test_heavy_text(scripted, send):
    assert_harmless(scripted, send, 700 * MB)


@names(heavy.ENGINE_INPUTS)
def test_many_sequences(real, send):
    assert_harmless(real, send, 700 * MB)


@names(heavy.IMAGE_INPUTS)
def test_heavy_images(real, send):
    assert_harmless(real, send, 1200 * MB)


def test_reloads_leave_nothing_in_the_front(tokenizer_only):
    with run_server() as server:
        sizes = []
        for _ in range(7):
            server.load_model(tokenizer_only)
            server.predict(raw("Hi", Grammar=heavy.YES_OR_NO))
            assert server.call("Free").success
            assert server.descendants() == []
            sizes.append(psutil.Process(server.process.pid).memory_info().rss)
    assert sizes[-1] - sizes[2] < 60 * MB


def test_a_reply_that_outgrows_its_limit_is_refused_unless_streamed(tokenizer_only):
    with heavy.target(tokenizer_only, "max_reply_tokens:50") as target:
        body = {"prompt": script(" a", repeat=30), "n": 2, "max_tokens": 99}
        heavy.expecting([target.post("/v1/completions", body)], 400, "max_reply_tokens")
        heavy.expecting([target.post("/v1/completions", body | {"stream": True})], 200, "[DONE]")
