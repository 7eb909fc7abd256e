"""The rest of the suite asks for float32. Users seldom do, and get the checkpoint's 16 bits."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.checkpoints import SMOLLM
from tests.conformance.conftest import CONTEXT
from tests.harness import chat, raw

QUESTION, ANSWER = "What is the capital of France?", "The capital of France is Paris."


def test_the_default_dtype_gives_the_answer_and_nearly_the_logprobs(load, reference):
    # "auto" is the default. It is spelt out because the CPU test builds preset float32.
    server = load(SMOLLM, {"dtype": "auto"}, DType="", MaxModelLen=CONTEXT)
    with ThreadPoolExecutor(3) as pool:
        answers = list(pool.map(server.predict, [chat(QUESTION, Tokens=7)] * 3))
    assert [answer.message for answer in answers] == [ANSWER] * 3

    prompt = "1, 2, 3, 4, 5,"
    entries = server.predict(raw(prompt, Tokens=4, Logprobs=1)).logprobs
    token_ids = [entry["id"] for entry in entries]
    assert reference.decode(token_ids) == " 6, "
    rows = reference.logits(reference.encode(prompt), token_ids).log_softmax(-1)
    expected = [row[id].item() for row, id in zip(rows, token_ids, strict=True)]
    assert [entry["logprob"] for entry in entries] == pytest.approx(expected, abs=0.2)
