"""LocalAI's own tests/e2e-backends, when LOCALAI_E2E_BIN names its compiled test binary."""

import os
import re
import subprocess

import pytest

from enginebay.services.localai.registration.names import own_name
from tests.checkpoints import GRANITE, MINILM, NER, fetch

RUNS = {
    "generation": (GRANITE, "predict,stream,tokenize,logprobs,logit_bias,tools"),
    "embeddings": (MINILM, "embeddings"),
    "entities": (NER, "token_classify"),
}


@pytest.mark.parametrize(("checkpoint", "capabilities"), RUNS.values(), ids=RUNS)
def test_suite_passes(site, engine, checkpoint, capabilities):
    if not (suite := os.environ.get("LOCALAI_E2E_BIN")):
        pytest.skip("LOCALAI_E2E_BIN is not set")
    site.register()
    capabilities = f"health,load,{capabilities}"
    env = site.env | {
        # Never the checkout's run.sh: the suite makes every file beside it executable.
        "BACKEND_BINARY": str(site.backends / own_name(engine) / "run.sh"),
        "BACKEND_TEST_MODEL_FILE": fetch(checkpoint),
        "BACKEND_TEST_CAPS": capabilities,
        "BACKEND_TEST_THREADS": str(min(os.cpu_count(), 4)),
        "BACKEND_TEST_EMBEDDING_LAYOUT": "final",
    }
    command = [os.path.abspath(suite), "-test.v", "-ginkgo.no-color"]
    result = subprocess.run(command, env=env, cwd=site.path, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout[-6000:] + result.stderr[-2000:]
    assert int(re.search(r"(\d+) Passed", result.stdout)[1]) == len(capabilities.split(","))
