import pytest

from tests.harness import WEATHER, raw
from tests.services.http.support import fetch_text, post, user

TEXT = "Grüße from the 🌍"


def test_a_prompt_survives_the_round_trip(server):
    reply = post(server, "/tokenize", prompt=TEXT, return_token_strs=True)
    assert reply["tokens"] == list(server.call("TokenizeString", raw(TEXT)).tokens)
    assert reply["count"] == len(reply["tokens"]) == len(reply["token_strs"])
    assert reply["max_model_len"] == 4096
    assert post(server, "/detokenize", tokens=reply["tokens"]) == {"prompt": TEXT}


def test_messages_are_counted_as_a_chat_would_be(server):
    fields = {"messages": user(TEXT), "tools": [WEATHER]}
    count = post(server, "/tokenize", **fields)["count"]
    assert count == post(server, "/v1/chat/completions", **fields)["usage"]["prompt_tokens"]
    assert post(server, "/tokenize", **fields, add_generation_prompt=False)["count"] < count


def test_text_beyond_the_context_can_be_counted(server):
    assert post(server, "/tokenize", prompt=" word" * 5000)["count"] == 5000


@pytest.mark.parametrize(
    ("path", "body", "words"),
    [
        ("/tokenize", {}, "either prompt or messages"),
        ("/tokenize", {"prompt": "", "messages": []}, "either prompt or messages"),
        ("/detokenize", {"tokens": [-1]}, "vocabulary"),
        ("/detokenize", {"tokens": [10**9]}, "vocabulary"),
        ("/score", {"queries": "a"}, "documents"),
        ("/score", {"queries": ["a", "b"], "documents": ["c"] * 3}, "2 queries for 3"),
        ("/v2/rerank", {"query": "a", "documents": ["b"]}, "cross-encoder"),
    ],
)
def test_mistakes(server, path, body, words):
    status, text = fetch_text(server, path, body)
    assert (status, words in text) == (400, True), text
