"""OpenAI's and Anthropic's own clients."""

import json

import anthropic
import openai
import pytest

from tests.checkpoints import GRANITE
from tests.clients.weather import EXPECTED, EXTRACT, QUESTION, Weather, get_weather
from tests.harness import WEATHER

pytestmark = pytest.mark.usefixtures("url")


def test_openai_on_responses():
    fields = {"model": GRANITE, "temperature": 0}
    tools = [{"type": "function"} | WEATHER["function"]]
    with openai.OpenAI() as client:
        with client.responses.stream(**fields, tools=tools, input=QUESTION) as stream:
            first = stream.get_final_response()
        (call,) = first.output
        output = get_weather(**json.loads(call.arguments))
        result = {"type": "function_call_output", "call_id": call.call_id, "output": output}
        with client.responses.stream(
            **fields, tools=tools, input=[result], previous_response_id=first.id
        ) as stream:
            assert "17" in "".join(e.delta for e in stream if e.type.endswith("output_text.delta"))
        typed = client.responses.parse(**fields, input=EXTRACT, text_format=Weather)
    assert typed.output_parsed == EXPECTED


def test_anthropic():
    fields = {"model": GRANITE, "max_tokens": 100, "extra_body": {"temperature": 0}}
    with anthropic.Anthropic() as client:
        runner = client.beta.messages.tool_runner(
            **fields,
            tools=[anthropic.beta_tool(get_weather)],
            messages=[{"role": "user", "content": QUESTION}],
            stream=True,
        )
        asked, answered = [stream.get_final_message() for stream in runner]
        typed = client.messages.parse(
            **fields, messages=[{"role": "user", "content": EXTRACT}], output_format=Weather
        )
    assert (asked.stop_reason, answered.stop_reason) == ("tool_use", "end_turn")
    assert "17" in answered.content[0].text
    assert answered.usage.cache_read_input_tokens > 0
    assert typed.parsed_output == EXPECTED
