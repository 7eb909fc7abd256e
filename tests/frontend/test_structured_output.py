"""Each row of "Structured output" in docs/localai.md: what LocalAI loses, and the way round it."""

import json
from typing import Literal

import openai
import pydantic
import pytest

from enginebay.services.localai.registration.names import own_name
from tests.checkpoints import GRANITE
from tests.frontend.routes import anthropic, ollama, responses
from tests.harness import tool

QUESTION = "What is the capital of France?"
MESSAGES = [{"role": "user", "content": QUESTION}]
# A small model that is kept from writing prose would sooner call a tool than begin JSON.
IN_JSON = {"role": "system", "content": "Give your final answer as a JSON object."}
NO_CALL = {"100270": -100}  # Granite's <tool_call>


class Verdict(pydantic.BaseModel):
    """No model would write this unless it were made to."""

    zq: Literal["x7"]


class Bounded(pydantic.BaseModel):
    zq: int = pydantic.Field(ge=4100, le=4105)


class Nested(pydantic.BaseModel):
    verdict: Verdict
    bounded: Bounded


class Stop(pydantic.BaseModel):
    station: str


class Journey(pydantic.BaseModel):
    start: Stop


STRICT = tool("get_time", "Get the time in a zone.", strict=True, zone={"enum": ["UTC", "CET"]})
LOOSE = tool("get_time", "Get the time in a zone.", zone={"enum": ["UTC", "CET"]})
NESTED_TOOLS = [openai.pydantic_function_tool(model) for model in (Journey, Nested)]


def schema_of(model):
    return json.dumps(model.model_json_schema())


@pytest.fixture(scope="module")
def localai(site, engine):
    site.register()
    site.add_model("chat", own_name(engine), GRANITE)
    site.add_model("nested", own_name(engine), GRANITE, grammar=schema_of(Nested))
    site.add_model("raw", own_name(engine), GRANITE, template={})
    with site.run() as localai:
        yield localai


def parse(localai, model, **fields):
    fields |= {"max_tokens": 60, "logit_bias": NO_CALL}
    reply = localai.openai.chat.completions.parse(
        model="chat", messages=MESSAGES, response_format=model, **fields
    )
    return reply.choices[0].message


@pytest.mark.parametrize(
    "tools",
    [openai.omit, NESTED_TOOLS],
    ids=["no tools", "strict tools that LocalAI cannot convert"],
)
def test_a_flat_model_is_enforced(localai, tools):
    assert parse(localai, Verdict, tools=tools).parsed == Verdict(zq="x7")


def test_a_flat_model_is_enforced_beside_tools_that_are_not_strict(localai):
    response_format = {"type": "json_schema", "json_schema": {"name": "verdict"}}
    response_format["json_schema"]["schema"] = Verdict.model_json_schema()
    fields = {"response_format": response_format, "tools": [LOOSE], "logit_bias": NO_CALL}
    turn = localai.chat("chat", QUESTION, **fields)
    assert json.loads(turn.content) == {"zq": "x7"}


@pytest.mark.parametrize(
    ("model", "tools"), [(Nested, openai.omit), (Bounded, openai.omit), (Verdict, [STRICT])]
)
def test_what_the_chat_route_loses_is_enforced_from_metadata(localai, model, tools):
    with pytest.raises((pydantic.ValidationError, openai.LengthFinishReasonError)):
        parse(localai, model, tools=tools)
    message = parse(localai, model, tools=tools, metadata={"json_schema": schema_of(model)})
    assert isinstance(message.parsed, model)


def test_an_agent_calls_its_tool_and_then_answers_in_its_output_type(localai):
    fields = {"tools": [STRICT], "metadata": {"json_schema": schema_of(Nested)}}
    question = "Use the tool to get the time in UTC."
    (call,) = localai.chat("chat", question, stream=True, **fields).tool_calls
    assert (call["name"], json.loads(call["arguments"])) == ("get_time", {"zone": "UTC"})
    past_call = {"id": call.pop("id"), "type": "function", "function": call}
    result = {"role": "tool", "tool_call_id": past_call["id"], "content": "12:00"}
    history = [IN_JSON, question, {"role": "assistant", "tool_calls": [past_call]}, result]
    Nested.model_validate_json(localai.chat("chat", *history, stream=True, **fields).content)


def test_a_broken_schema_in_metadata_is_refused(localai):
    with pytest.raises(openai.InternalServerError, match="JSON"):
        localai.chat("chat", QUESTION, metadata={"json_schema": "{"})


@pytest.mark.parametrize("route", [responses, anthropic])
def test_a_forced_call_carries_a_schema_on_the_other_routes(localai, route):
    choice = "required" if route is responses else {"type": "any"}
    function = {"name": "answer_with", "description": "", "parameters": Nested.model_json_schema()}
    turn = route(localai, "chat", QUESTION, False, [{"function": function}], tool_choice=choice)
    Nested.model_validate(turn.calls[0][1])


def test_the_responses_and_ollama_routes_drop_their_own_formats(localai):
    with pytest.raises(pydantic.ValidationError, match="Paris"):
        localai.openai.responses.parse(
            model="chat", input=QUESTION, text_format=Verdict, max_output_tokens=10
        )
    fields = {"messages": MESSAGES, "stream": False, "options": {"num_predict": 10}}
    reply = localai.post("/api/chat", model="chat", format=Verdict.model_json_schema(), **fields)
    assert reply["message"]["content"].startswith("The capital")


def test_a_schema_in_the_yaml_holds_on_every_route_but_chat(localai):
    reply = localai.openai.responses.parse(model="nested", input=QUESTION, text_format=Nested)
    assert reply.output_parsed.verdict.zq == "x7"
    for route in (ollama, anthropic):
        Nested.model_validate_json(route(localai, "nested", QUESTION, True).content)
    assert "Paris" in localai.chat("nested", QUESTION, max_tokens=10).content


def test_ollamas_raw_mode_needs_a_model_without_the_template(localai):
    fields = {"prompt": "1, 2, 3, 4,", "raw": True, "stream": False, "options": {"num_predict": 2}}
    reply = localai.post("/api/generate", model="raw", **fields)
    tokens = localai.post("/v1/tokenize", model="raw", content=fields["prompt"])["tokens"]
    assert (reply["response"].strip(), reply["prompt_eval_count"]) == ("5", len(tokens))
    assert localai.post("/api/generate", model="chat", **fields)["prompt_eval_count"] > len(tokens)
