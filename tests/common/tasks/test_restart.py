import numpy as np
import pytest
from sentence_transformers import SentenceTransformer

from tests.checkpoints import MINILM, fetch
from tests.services.http.support import run_http


@pytest.mark.long
def test_the_first_batch_after_a_restart_is_served_without_torch(tmp_path):
    folder, texts = fetch(MINILM), ["a", "b", "c", "d", "long " * 300]
    expected = SentenceTransformer(folder, device="cpu").encode(texts)
    for env in ({}, {"PYTHONPROFILEIMPORTTIME": "1"}):
        env["ENGINEBAY_CACHE_DIR"] = str(tmp_path)
        with run_http("--model", folder, engine="transformers", env=env) as server:
            reply = server.openai.embeddings.create(model=folder, input=texts)
            imported = {line.rpartition("|")[2].strip() for line in server.log.splitlines()}
        np.testing.assert_allclose([each.embedding for each in reply.data], expected, atol=1e-4)
    assert "numpy" in imported
    assert not imported & {"torch", "transformers"}
