"""Each framework streams a tool round trip, and gives a typed result."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.checkpoints import GRANITE, MINILM
from tests.clients.conftest import serving
from tests.clients.weather import EXPECTED, EXTRACT, QUESTION, REPORT, Weather, get_weather

pytestmark = pytest.mark.usefixtures("url")


async def test_openai_agents():
    from agents import Agent, ModelSettings, OpenAIProvider, Runner, function_tool

    # Given as a text, a name with a slash would be read as PROVIDER/MODEL.
    model = OpenAIProvider().get_model(GRANITE)
    agent = Agent(name="Forecaster", model=model, model_settings=ModelSettings(temperature=0))
    run = Runner.run_streamed(agent.clone(tools=[function_tool(get_weather)]), QUESTION)
    events = [event.data async for event in run.stream_events() if hasattr(event, "data")]
    assert "17" in "".join(e.delta for e in events if e.type == "response.output_text.delta")
    assert (await Runner.run(agent.clone(output_type=Weather), EXTRACT)).final_output == EXPECTED


@pytest.mark.parametrize("provider", ["openai", "openai-chat", "anthropic"])
async def test_pydantic_ai(provider):
    from pydantic_ai import Agent, NativeOutput

    model, settings = f"{provider}:{GRANITE}", {"extra_body": {"temperature": 0}}
    agent = Agent(model, tools=[get_weather], model_settings=settings)
    async with agent.run_stream(QUESTION) as run:
        assert "17" in "".join([text async for text in run.stream_text(delta=True)])
    for output_type in (Weather,) if provider == "anthropic" else (Weather, NativeOutput(Weather)):
        agent = Agent(model, output_type=output_type, model_settings=settings)
        assert (await agent.run(EXTRACT)).output == EXPECTED


@pytest.mark.parametrize(
    ("provider", "fields"),
    [("openai", {}), ("openai", {"use_responses_api": True}), ("anthropic", {"max_tokens": 200})],
)
def test_langchain(provider, fields):
    from langchain.agents import create_agent
    from langchain.chat_models import init_chat_model

    model = init_chat_model(GRANITE, model_provider=provider, temperature=0, **fields)
    stream = create_agent(model, [get_weather]).stream(
        {"messages": [QUESTION]}, stream_mode="messages"
    )
    assert "17" in "".join(chunk.text for chunk, place in stream if chunk.type != "tool")
    assert model.with_structured_output(Weather).invoke(EXTRACT) == EXPECTED


def test_langchain_embeddings():
    from langchain_core.vectorstores import InMemoryVectorStore
    from langchain_openai import OpenAIEmbeddings

    with serving(MINILM) as url:
        embeddings = OpenAIEmbeddings(
            model=MINILM, base_url=f"{url}/v1", check_embedding_ctx_length=False
        )
        store = InMemoryVectorStore.from_texts(["Stocks fell today.", REPORT], embeddings)
        assert store.similarity_search(QUESTION, k=1)[0].page_content == REPORT


@pytest.mark.parametrize("provider", ["responses", "chat", "messages"])
def test_vercel_ai_sdk(provider):
    # Node.js looks for packages beside the script, and they are in the environment.
    script = shutil.copy(Path(__file__).with_name("ai_sdk.mjs"), sys.prefix)
    command = ["node", script, provider, GRANITE, QUESTION, REPORT, EXTRACT]
    result = json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)
    assert "17" in result["text"]
    assert Weather(**result["typed"]) == EXPECTED
