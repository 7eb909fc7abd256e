"""Embedding gives what sentence-transformers gives."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import openai
import pytest

from enginebay.common.engine import Feature
from enginebay.services.localai import backend_pb2 as pb
from tests.checkpoints import MINILM, fetch
from tests.conformance.test_http import connect
from tests.harness import Code, raw, refused

MAX_LENGTH = 256
LONG = " ".join(f"Sentence {number} is about the weather." for number in range(80))
TEXTS = ["A cat sits on the mat.", "", "  Grüße aus 東京 🌸\n", "before [SEP] after", LONG]


@pytest.fixture(scope="module")
def original():
    from sentence_transformers import SentenceTransformer

    return SentenceTransformer(fetch(MINILM), device="cpu")


@pytest.fixture
def minilm(load):
    return load(MINILM)


def embed(server, text="", **fields):
    return server.call("Embedding", pb.PredictOptions(Embeddings=text, **fields))


@pytest.mark.parametrize("text", TEXTS, ids=["plain", "empty", "unicode", "special", "long"])
def test_text_is_cut_pooled_and_normalised_as_the_checkpoint_says(minilm, original, text):
    reply = embed(minilm, text)
    np.testing.assert_allclose(reply.embeddings, original.encode(text), atol=1e-4)
    assert (reply.layout, reply.tokens, reply.dim) == (pb.EMBEDDING_LAYOUT_FINAL, 1, 384)
    assert reply.prompt_tokens == min(len(original.tokenizer.encode(text)), MAX_LENGTH)


def test_a_cut_is_logged_without_the_text(minilm):
    embed(minilm, LONG)
    assert f"cut a text of {len(LONG)} characters to the model's 256 tokens" in minilm.log
    assert "weather" not in minilm.log


def test_ids_are_taken_as_they_are(minilm, original):
    token_ids = original.tokenizer.encode(TEXTS[0])
    reply = embed(minilm, EmbeddingTokens=token_ids)
    np.testing.assert_allclose(reply.embeddings, original.encode(TEXTS[0]), atol=1e-4)
    assert reply.prompt_tokens == len(token_ids)


def test_concurrent_callers_each_get_their_own_vector(minilm, original):
    texts = [LONG[start : start + 10 + 7 * start] for start in range(24)]
    with ThreadPoolExecutor(len(texts)) as callers:
        vectors = [reply.embeddings for reply in callers.map(lambda t: embed(minilm, t), texts)]
    np.testing.assert_allclose(vectors, original.encode(texts), atol=1e-4)


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"EmbeddingTokens": [101, 30522]}, "vocabulary"),
        ({"EmbeddingTokens": [-1]}, "vocabulary"),
        ({"EmbeddingTokens": [5] * (MAX_LENGTH + 1)}, "from 1 to 256"),
        ({"EmbeddingTokens": [5], "text": "a"}, "both"),
        ({"text": "a" * 4_000_001}, "max_text_chars"),
    ],
)
def test_bad_input_is_refused(minilm, fields, words):
    with refused(Code.INVALID_ARGUMENT, words):
        embed(minilm, **fields)


def test_other_tasks_are_refused_by_name(minilm):
    for method, request, feature in [
        ("Predict", raw("Hello"), Feature.GENERATE),
        ("Score", pb.ScoreRequest(prompt="a", candidates=["b"]), Feature.GENERATE),
        ("Rerank", pb.RerankRequest(query="a", documents=["b"]), Feature.RERANK),
        ("TokenClassify", pb.TokenClassifyRequest(text="a"), Feature.CLASSIFY_TOKENS),
    ]:
        with refused(Code.INVALID_ARGUMENT, feature):
            minilm.call(method, request)


@pytest.mark.parametrize("method", ["Embedding", "Rerank", "Score", "TokenClassify"])
def test_a_request_for_another_model_is_refused(minilm, method):
    kind = pb.PredictOptions if method == "Embedding" else getattr(pb, f"{method}Request")
    with refused(Code.NOT_FOUND, "model identity mismatch"):
        minilm.call(method, kind(ModelIdentity="another/model"))


@pytest.mark.slow
def test_pooling_none_gives_every_token(load, original):
    server = load(MINILM, Type="SentenceTransformer", Options=["pooling:none"])
    for text in (TEXTS[0], LONG):
        reply = embed(server, text)
        expected = original.encode(text, output_value="token_embeddings")
        assert reply.layout == pb.EMBEDDING_LAYOUT_PER_TOKEN
        assert (reply.tokens, reply.dim) == expected.shape
        np.testing.assert_allclose(reply.embeddings, expected.flatten(), atol=1e-3)


def test_http_shortens_embeddings_and_scores_by_cosine(minilm, original):
    texts = TEXTS[0], "A kitten rests on a rug.", "Stocks fell."
    expected = original.encode(texts)
    with connect(minilm) as client:
        short = client.embeddings.create(model=MINILM, input=texts[0], dimensions=64)
        body = {"text_1": texts[0], "text_2": texts[1:]}
        scores = client.post("/score", body=body, cast_to=object)["data"]
        with pytest.raises(openai.BadRequestError, match="384"):
            client.embeddings.create(model=MINILM, input=texts[0], dimensions=385)
    start = expected[0, :64]
    np.testing.assert_allclose(short.data[0].embedding, start / np.linalg.norm(start), atol=1e-3)
    np.testing.assert_allclose([s["score"] for s in scores], expected[1:] @ expected[0], atol=1e-3)
