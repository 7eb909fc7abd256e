"""Rerank gives what sentence-transformers' CrossEncoder gives."""

import numpy as np
import pytest

from enginebay.services.localai import backend_pb2 as pb
from tests.checkpoints import CROSS_ENCODER, fetch
from tests.conformance.test_http import connect
from tests.harness import Code, refused

QUERY = "How many people live in Berlin?"
DOCUMENTS = [
    "Berlin is well known for its museums.",
    "",
    "Berlin has 3,520,031 registered inhabitants.",
    "東京 is the capital of Japan 🌸",
    "Berlin is well known for its museums.",
]


@pytest.fixture(scope="module")
def original():
    from sentence_transformers import CrossEncoder

    return CrossEncoder(fetch(CROSS_ENCODER), device="cpu")


@pytest.fixture
def ranker(load):
    return load(CROSS_ENCODER)


def rerank(server, query, documents, **fields):
    return server.call("Rerank", pb.RerankRequest(query=query, documents=documents, **fields))


@pytest.mark.parametrize(
    ("query", "documents"),
    [
        (QUERY, DOCUMENTS),
        (QUERY, ["Many people live in the city. " * 100]),
        ("Who lives in Berlin? " * 110, ["Berliners.", "People live there. " * 100]),
        (QUERY, [f"The town has {number**3} people." for number in range(70)]),
    ],
    ids=["short", "long document", "long query", "many"],
)
def test_scores_match_and_come_best_first(ranker, original, query, documents):
    reply = rerank(ranker, query, documents)
    indices = [result.index for result in reply.results]
    scores = [result.relevance_score for result in reply.results]
    assert sorted(indices) == list(range(len(documents)))
    assert scores == sorted(scores, reverse=True)
    assert [result.text for result in reply.results] == [documents[index] for index in indices]
    expected = original.predict([(query, document) for document in documents])
    np.testing.assert_allclose(scores, expected[indices], atol=1e-3)
    pairs = original.tokenizer([query] * len(documents), documents, truncation=True)
    assert reply.usage.prompt_tokens == reply.usage.total_tokens == sum(map(len, pairs.input_ids))


def test_top_n_keeps_the_best_and_counts_all(ranker):
    best, everything = (rerank(ranker, QUERY, DOCUMENTS, top_n=n) for n in (1, 99))
    assert [result.index for result in best.results] == [2]
    assert len(everything.results) == len(DOCUMENTS)
    assert best.usage == everything.usage


def test_no_documents_still_have_usage(ranker):
    reply = rerank(ranker, QUERY, [])
    assert not reply.results
    assert reply.HasField("usage")


def test_bad_input_is_refused(ranker):
    with refused(Code.INVALID_ARGUMENT, "top_n"):
        rerank(ranker, QUERY, DOCUMENTS, top_n=-1)
    with refused(Code.INVALID_ARGUMENT, "max_text_chars"):
        rerank(ranker, QUERY, ["fine", "a" * 4_000_001])
    with refused(Code.INVALID_ARGUMENT, "max_documents"):
        rerank(ranker, QUERY, [""] * 65_537)
    with refused(Code.INVALID_ARGUMENT, "embeddings"):
        ranker.call("Embedding", pb.PredictOptions(Embeddings="a"))


@pytest.mark.parametrize("queries", [QUERY, [QUERY, "What is Berlin known for?", QUERY]])
def test_http_scores_pairs_in_their_order(ranker, original, queries):
    documents = DOCUMENTS[2:]
    each = [queries] * 3 if isinstance(queries, str) else queries
    with connect(ranker) as client:
        body = {"queries": queries, "documents": documents}
        scores = client.post("/score", body=body, cast_to=object)["data"]
    expected = original.predict(list(zip(each, documents, strict=True)))
    np.testing.assert_allclose([entry["score"] for entry in scores], expected, atol=1e-3)
