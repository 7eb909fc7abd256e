"""Real models behind LocalAI, on the engine that `--engine` names. One is loaded at a time."""

import base64
import io
import json
import math
import re

import pytest
from PIL import Image

from enginebay.services.localai.registration.names import own_name
from tests.checkpoints import (
    CROSS_ENCODER,
    GRANITE,
    MINILM,
    NER,
    SMOLLM,
    SMOLVLM,
    fetch,
    reference_tokenizer,
)
from tests.frontend.routes import ROUTES, TOOL_ROUTES
from tests.harness import CLOCK, WEATHER, wait_until, wait_until_gone

CAPITAL = "What is the capital of France?"
FORECAST = "What is the weather in Oslo?"

both_ways = pytest.mark.parametrize("stream", [False, True], ids=["unary", "stream"])


@pytest.fixture(scope="module")
def localai(site, engine):
    backend = own_name(engine)
    site.register()
    site.add_model("text", backend, SMOLLM)
    site.add_model("tools", backend, GRANITE)
    small_images = {"mm_processor_kwargs": {"size": {"longest_edge": 512}}}
    site.add_model("vision", backend, SMOLVLM, engine_args=small_images)
    site.add_model("embedder", backend, MINILM, type="SentenceTransformer", embeddings=True)
    site.add_model("ranker", backend, CROSS_ENCODER, reranking=True)
    detection = {"min_score": 0.5, "default_action": "mask"}
    site.add_model("ner", backend, NER, known_usecases=["token_classify"], pii_detection=detection)
    with site.run() as localai:
        yield localai
        processes = localai.backend_processes()
    wait_until_gone(processes)


@pytest.fixture(scope="module")
def tokenizer(site):
    return reference_tokenizer(fetch(SMOLLM))


def count_prompt(tokenizer, text):
    messages = [{"role": "user", "content": text}]
    prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
    return len(tokenizer.encode(prompt, add_special_tokens=False))


class TestText:
    @both_ways
    @pytest.mark.parametrize("route", ROUTES)
    def test_every_route_gives_the_answer_and_its_usage(self, localai, tokenizer, route, stream):
        turn = route(localai, "text", CAPITAL, stream, max_tokens=7)
        assert turn.content == "The capital of France is Paris."
        omits_prompt = route.__name__ == "anthropic" and stream
        assert turn.usage == (0 if omits_prompt else count_prompt(tokenizer, CAPITAL), 7)

    @both_ways
    def test_completions(self, localai, stream):
        fields = {"model": "text", "prompt": "1, 2, 3, 4,", "max_tokens": 6, "stream": stream}
        reply = localai.openai.completions.create(**fields)
        chunks = reply if stream else [reply]
        assert "".join(choice.text or "" for c in chunks for choice in c.choices) == " 5, 6,"

    @both_ways
    def test_a_model_with_no_tool_markup_makes_a_required_call(self, localai, stream):
        fields = {"tools": [WEATHER], "tool_choice": "required", "max_tokens": 100}
        turn = localai.chat("text", FORECAST, stream=stream, **fields)
        assert turn.calls == [("get_weather", {"city": "Oslo"})]
        assert not turn.content.strip()

    def test_a_final_assistant_message_is_continued(self, localai):
        messages = [
            {"role": "user", "content": CAPITAL},
            {"role": "assistant", "content": "The capital of France"},
        ]
        (choice,) = localai.openai.chat.completions.create(
            model="text",
            messages=messages,
            max_tokens=3,
            metadata={"continue_final_message": "true"},
        ).choices
        assert choice.message.content.strip() == "is Paris."

    def test_logprobs(self, localai):
        messages = [{"role": "user", "content": CAPITAL}]
        (choice,) = localai.openai.chat.completions.create(
            model="text", messages=messages, max_tokens=4, logprobs=True, top_logprobs=3
        ).choices
        entries = choice.logprobs.content
        assert [entry.token for entry in entries] == ["The", " capital", " of", " France"]
        for entry in entries:
            best, *others = entry.top_logprobs
            assert (best.token, best.logprob) == (entry.token, entry.logprob)
            assert len(others) == 2
            assert 0.5 < sum(math.exp(top.logprob) for top in entry.top_logprobs) <= 1.001

    def test_logit_bias(self, localai, tokenizer):
        (banana,) = tokenizer.encode(" banana")
        turn = localai.chat("text", CAPITAL, max_tokens=2, logit_bias={str(banana): 100})
        assert turn.content.split() == ["banana"] * 2

    @both_ways
    def test_json_schema(self, localai, stream):
        properties = {"city": {"enum": ["Paris", "Rome"]}, "is_big": {"type": "boolean"}}
        schema = {"name": "answer", "schema": {"type": "object", "properties": properties}}
        response_format = {"type": "json_schema", "json_schema": schema}
        turn = localai.chat("text", CAPITAL, stream=stream, response_format=response_format)
        answer = json.loads(turn.content)
        assert (answer["city"], type(answer["is_big"])) == ("Paris", bool)

    def test_tokenize_and_detokenize(self, localai, tokenizer):
        text = "Grüße, 世界!"
        tokens = localai.post("/v1/tokenize", model="text", content=text)["tokens"]
        assert tokens == tokenizer.encode(text)
        assert localai.post("/v1/detokenize", model="text", tokens=tokens)["content"] == text

    def test_score_agrees_with_the_logprobs_of_generation(self, localai, tokenizer):
        messages = [{"role": "user", "content": CAPITAL}]
        (choice,) = localai.openai.chat.completions.create(
            model="text", messages=messages, max_tokens=3, logprobs=True
        ).choices
        prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
        reply = localai.post(
            "/api/score", model="text", prompt=prompt, candidates=[choice.message.content, "Rome"]
        )
        said, other = reply["candidates"]
        expected = sum(entry.logprob for entry in choice.logprobs.content)
        assert (said["log_prob"], said["num_tokens"]) == (pytest.approx(expected, abs=0.05), 3)
        assert other["log_prob"] < said["log_prob"]

    def test_a_disconnect_stops_generation(self, localai):
        with localai.openai.chat.completions.create(
            model="text",
            messages=[{"role": "user", "content": "Tell a long story."}],
            stream=True,
            extra_body={"ignore_eos": True},
        ) as chunks:
            assert any(chunk.choices[0].delta.content for chunk in chunks)
        ending = wait_until(lambda: re.search(r"finish=cancelled.* tokens=(\d+)", localai.log))
        assert int(ending[1]) < 100


class TestTools:
    @both_ways
    def test_round_trip(self, localai, stream):
        fields = {"stream": stream, "tools": [WEATHER, CLOCK], "max_tokens": 40}
        turn = localai.chat("tools", FORECAST, **fields)
        assert turn.calls == [("get_weather", {"city": "Oslo"})]
        assert (turn.content.strip(), turn.finish_reason) == ("", "tool_calls")

        (call,) = turn.tool_calls
        function = {"name": call["name"], "arguments": call["arguments"]}
        calls = [{"id": call["id"], "type": "function", "function": function}]
        asked = {"role": "assistant", "content": None, "tool_calls": calls}
        result = {"role": "tool", "tool_call_id": call["id"], "content": '{"celsius": 17}'}
        turn = localai.chat("tools", FORECAST, asked, result, **fields)
        assert "17" in turn.content
        assert "<" not in turn.content
        assert (turn.calls, turn.finish_reason) == ([], "stop")

    @pytest.mark.parametrize("route", TOOL_ROUTES[1:])
    def test_other_routes(self, localai, route):
        turn = route(localai, "tools", FORECAST, True, [WEATHER, CLOCK], max_tokens=40)
        assert (turn.content.strip(), turn.calls) == ("", [("get_weather", {"city": "Oslo"})])

    @pytest.mark.parametrize(
        ("choice", "text", "names"),
        [
            ("none", FORECAST, []),
            ("required", "Say hello to Oslo.", ["get_weather", "get_time"]),
            ({"type": "function", "function": {"name": "get_time"}}, FORECAST, ["get_time"]),
        ],
        ids=["none", "required", "named"],
    )
    def test_tool_choice(self, localai, choice, text, names):
        fields = {"tools": [WEATHER, CLOCK], "tool_choice": choice}
        turn = localai.chat("tools", text, max_tokens=40 if names else 12, **fields)
        assert bool(turn.calls) == bool(names)
        assert all(name in names for name, _ in turn.calls)
        assert "<tool_call>" not in turn.content

    def test_a_strict_tool(self, localai):
        strict = WEATHER | {"function": WEATHER["function"] | {"strict": True}}
        turn = localai.chat("tools", FORECAST, tools=[strict, CLOCK], max_tokens=40)
        assert turn.calls == [("get_weather", {"city": "Oslo"})]

    def test_json_object(self, localai):
        text = 'Answer as {"capital": ...}. ' + CAPITAL
        turn = localai.chat("tools", text, response_format={"type": "json_object"}, max_tokens=30)
        assert json.loads(turn.content) == {"capital": "Paris"}


class TestVision:
    @pytest.mark.parametrize(("colour", "stream"), [("red", False), ("blue", True)])
    def test_an_image(self, localai, colour, stream):
        png = io.BytesIO()
        Image.new("RGB", (64, 64), colour).save(png, "PNG")
        url = f"data:image/png;base64,{base64.b64encode(png.getvalue()).decode()}"
        content = [
            {"type": "image_url", "image_url": {"url": url}},
            {"type": "text", "text": "What color is this image? Answer in one word."},
        ]
        message = {"role": "user", "content": content}
        turn = localai.chat("vision", message, stream=stream, max_tokens=8)
        assert colour in turn.content.lower()
        assert turn.usage[0] > 64  # The image's own tokens are counted.


class TestEncoders:
    def test_embeddings_match_sentence_transformers(self, localai):
        from sentence_transformers import SentenceTransformer

        texts = ["A cat sleeps on the sofa.", "Die Börse fällt."]
        expected = SentenceTransformer(fetch(MINILM), device="cpu").encode(texts).tolist()
        reply = localai.openai.embeddings.create(model="embedder", input=texts)
        for item, vector in zip(reply.data, expected, strict=True):
            assert item.embedding == pytest.approx(vector, abs=2e-3)

    def test_rerank(self, localai):
        documents = ["Bananas are yellow.", "Paris is the capital of France.", "France has wine."]
        reply = localai.post(
            "/v1/rerank", model="ranker", query=CAPITAL, documents=documents, top_n=2
        )
        found = [(result["index"], result["document"]["text"]) for result in reply["results"]]
        assert found == [(1, documents[1]), (2, documents[2])]
        assert reply["usage"]["total_tokens"] > 30

    def test_entities(self, localai):
        text = "Café news 😀: George Washington visited Paris."
        reply = localai.post("/api/pii/analyze", text=text, detectors=["ner"])
        found = {text.encode()[e["start"] : e["end"]]: e["entity_type"] for e in reply["entities"]}
        assert (found[b"George Washington"], found[b"Paris"]) == ("PER", "LOC")
