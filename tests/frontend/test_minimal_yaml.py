"""A YAML with only a name, a backend and a model, and the lines that the log asks for."""

import openai
import pytest
import yaml

from tests.checkpoints import GRANITE, SMOLLM
from tests.harness import WEATHER

CAPITAL = "What is the capital of France?"


@pytest.fixture(scope="module")
def localai(site):
    site.register()
    for name, checkpoint in (("minimal", SMOLLM), ("chat-only", GRANITE)):
        parameters = {"model": site.link(checkpoint), "temperature": 0, "max_tokens": 40}
        config = {"name": name, "backend": "enginebay", "parameters": parameters}
        config |= {"known_usecases": ["chat"]} if name == "chat-only" else {}
        (site.models / f"{name}.yaml").write_text(yaml.safe_dump(config))
    site.add_model("unlisted", "enginebay", GRANITE)
    advised = {
        "known_usecases": ["chat", "vision"],
        "function": {"grammar": {"schema_type": "json"}},
    }
    site.add_model("listed", "enginebay", GRANITE, **advised)
    with site.run() as localai:
        yield localai


def test_a_chat_that_looks_like_a_completion_is_not_answered_with_a_space(localai):
    with pytest.raises(openai.InternalServerError, match="use_tokenizer_template: true"):
        localai.chat("minimal", CAPITAL)
    assert "minimal.yaml: LocalAI sends a chat as bare text" in localai.log
    reply = localai.openai.completions.create(model="minimal", prompt="1, 2, 3, 4,", max_tokens=6)
    assert reply.choices[0].text == " 5, 6,"


@pytest.mark.parametrize("stream", [False, True])
def test_a_request_that_can_only_be_a_chat_gets_the_template(localai, stream):
    assert "Paris" in localai.chat("chat-only", CAPITAL, stream=stream).content
    turn = localai.chat("chat-only", "What is the weather in Oslo?", stream=stream, tools=[WEATHER])
    assert turn.calls == [("get_weather", {"city": "Oslo"})]


def test_the_advised_lines_make_localai_list_tools_and_vision(localai):
    listed = localai.capabilities()
    assert listed["listed"] - listed["unlisted"] == {"tools", "vision"}
