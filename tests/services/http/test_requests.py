"""What a body asks of the core, where the scripted engine could not tell."""

import re

import anthropic.types.message_create_params
import openai.types.responses.response_create_params
import pytest
from openai.types import CompletionCreateParams, EmbeddingCreateParams
from openai.types.chat import CompletionCreateParams as ChatParams

from enginebay.common.chat.messages import MediaSlot
from enginebay.common.constraints import Constraint, ToolChoice
from enginebay.common.engine import Sampling
from enginebay.common.errors import InvalidRequest, WrongModel
from enginebay.services.http.chat import ChatBody, read_request
from enginebay.services.http.completions import TextBody
from enginebay.services.http.messages import MessagesBody
from enginebay.services.http.pooling import EmbeddingsBody
from enginebay.services.http.responses import ResponsesBody
from enginebay.services.http.shared.body import HARMLESS_FIELDS
from enginebay.services.http.shared.models import served_names
from tests.harness import ROOT, WEATHER
from tests.services.http.support import fake_model, read_body, user


def read(defaults=None, **fields):
    body = read_body(ChatBody, **{"messages": user("Hi")} | fields)
    return read_request(body, fake_model(**defaults or {}))


def test_every_sampling_field_arrives():
    values = {
        "max_tokens": 9,
        "min_tokens": 2,
        "temperature": 0.5,
        "top_k": 7,
        "top_p": 0.9,
        "min_p": 0.1,
        "typical_p": 0.8,
        "repetition_penalty": 1.2,
        "frequency_penalty": 0.3,
        "presence_penalty": 0.4,
        "logit_bias": {5: -1.5},
        "seed": 0,
        "stop_token_ids": (4,),
    }
    assert read(**values, logprobs=True, top_logprobs=3).sampling == Sampling(**values, logprobs=3)
    assert read(top_k=-1).sampling == Sampling()


def test_defaults_fill_only_what_the_request_leaves_out():
    defaults = {"temperature": 0.6, "top_k": 20, "top_p": 0.9, "max_tokens": 50}
    assert read(defaults).sampling == Sampling(**defaults)
    overridden = read(defaults, temperature=0, top_k=-1, top_p=None, max_tokens=-1)
    assert overridden.sampling == Sampling(temperature=0, top_p=0.9)


@pytest.mark.parametrize(
    ("fields", "kind", "source"),
    [
        ({"json": {"type": "null"}}, "json_schema", '{"type":"null"}'),
        ({"json": '{"type": "null"}'}, "json_schema", '{"type": "null"}'),
        ({"json_object": True}, "json_schema", '{"type":"object"}'),
        ({"regex": "a+"}, "regex", "a+"),
        ({"choice": ["C++", "naïve one"]}, "regex", r"C\x2b\x2b|naïve\x20one"),
        ({"grammar": 'root ::= "a"'}, "gbnf", 'root ::= "a"'),
        ({"structural_tag": "{}"}, "structural_tag", "{}"),
    ],
)
def test_structured_outputs(fields, kind, source):
    assert read(structured_outputs=fields).constraint == Constraint(kind, source)


def test_text_parts_are_joined_by_a_newline():
    parts = [{"type": "text", "text": text} for text in ("one", "", "two")]
    assert read(messages=user(parts)).prompt.messages[0].text == "one\ntwo"


def test_tools_formats_and_template_variables_arrive():
    request = read(
        tools=[WEATHER],
        tool_choice={"type": "function", "function": {"name": "get_weather"}},
        parallel_tool_calls=False,
        response_format={"type": "json_schema", "json_schema": {"schema": {"type": "null"}}},
        reasoning_effort="low",
        chat_template_kwargs={"enable_thinking": False},
        ignore_eos=True,
    )
    assert request.tool_choice == ToolChoice("named", "get_weather")
    assert (request.parallel_tool_calls, request.ignore_eos) == (False, True)
    assert request.constraint == Constraint("json_schema", '{"type":"null"}')
    assert request.prompt.variables == {"reasoning_effort": "low", "enable_thinking": False}


def test_no_effort_turns_thinking_off():
    assert read(reasoning_effort="none").prompt.variables["enable_thinking"] is False


def test_the_spellings_of_llama_cpp_and_ollama():
    sampling = read(repeat_penalty=1.2, repeat_last_n=64, n_predict=9, max_tokens=9).sampling
    assert sampling == Sampling(repetition_penalty=1.2, repetition_window=64, max_tokens=9)
    assert read(repeat_penalty=1.2, repeat_last_n=0, num_predict=-1).sampling == Sampling()
    assert read_body(ResponsesBody, n_predict=9).max_output_tokens == 9
    with pytest.raises(InvalidRequest, match="n_predict is another name for max_tokens"):
        read(n_predict=9, max_tokens=8)
    for name in ("think", "enable_thinking"):
        assert read(**{name: False}).prompt.variables == {"enable_thinking": False}
    assert read(think="low").prompt.variables == {"reasoning_effort": "low"}


def test_media_keep_their_places():
    content = [
        {"type": "input_audio", "input_audio": {"data": "A", "format": "wav"}},
        {"type": "text", "text": "and"},
        {"type": "image_url", "image_url": {"url": "I"}},
    ]
    request = read(messages=user(content) + user([{"type": "video_url", "video_url": "V"}]))
    assert [message.content for message in request.prompt.messages] == [
        (MediaSlot("audio"), "and", MediaSlot("image")),
        (MediaSlot("video"),),
    ]
    assert [(item.data, item.label) for item in request.media] == [
        ("A", "messages[0].content[0]"),
        ("I", "messages[0].content[2]"),
        ("V", "messages[1].content[0]"),
    ]


def test_adapters_are_model_names():
    assert served_names(fake_model().config) == ["m", "gpt-5", "pirate", "none"]
    names = ("m", "org/m", "pirate", "none")
    assert [read(model=name).adapter for name in names] == [None, None, "pirate", "none"]
    assert [read(model=name).adapter for name in ("gpt-5", "claude-opus")] == [None, None]
    with pytest.raises(WrongModel, match=r"pirate.*--alias"):
        read(model="parrot")


@pytest.mark.parametrize(
    ("body", "params"),
    [
        (ChatBody, ChatParams.__args__[0]),
        (TextBody, CompletionCreateParams.__args__[0]),
        (EmbeddingsBody, EmbeddingCreateParams),
        (ResponsesBody, openai.types.responses.response_create_params.ResponseCreateParamsBase),
        (MessagesBody, anthropic.types.message_create_params.MessageCreateParamsBase),
    ],
)
def test_each_field_of_the_official_client_is_served_or_documented_as_not(body, params):
    documented = set(re.findall(r"`(\w+)`", (ROOT / "docs/http.md").read_text()))
    unread = {*params.__annotations__, *body.unsupported, *HARMLESS_FIELDS}
    assert unread - set(body.__struct_fields__) - documented == set()
