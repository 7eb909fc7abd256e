"""A first token that is slow to come."""

import asyncio
import json
from concurrent.futures import ThreadPoolExecutor

import pytest

from enginebay.common.errors import InvalidRequest
from enginebay.services.http.shared import wire
from tests.harness import script
from tests.services.http.support import fetch_events, fetch_text, outline, user

SLOW = script("Here it is.", delay=1.5 * wire.KEEP_ALIVE_SECONDS)


def test_each_protocol_keeps_its_stream_alive_in_a_form_that_its_client_reads(server, client):
    def chat():
        with client.chat.completions.stream(model="m", messages=user(SLOW)) as stream:
            deltas = [event.chunk.choices[0].delta for event in stream if event.type == "chunk"]
            assert (deltas[0].role, deltas[0].content) == ("assistant", "")
            assert [delta.role for delta in deltas].count("assistant") == 1
            return stream.get_final_completion().choices[0].message.content

    def completion():
        lines = fetch_text(server, "/v1/completions", {"prompt": SLOW, "stream": True})[1]
        texts = [json.loads(line[6:])["choices"][0]["text"] for line in lines.split("\n\n")[:-2]]
        assert texts[0] == ""
        return "".join(texts)

    def response():
        with client.responses.stream(model="m", input=SLOW) as stream:
            events = list(stream)
            kinds = [event.type.removeprefix("response.") for event in events]
            assert kinds[:3] == ["created", "in_progress", "in_progress"]
            assert [event.sequence_number for event in events] == list(range(len(events)))
            return stream.get_final_response().output_text

    def message():
        with server.anthropic.messages.stream(model="m", max_tokens=9, messages=user(SLOW)) as s:
            return s.get_final_text()

    def message_events():
        events = fetch_events(server, "/v1/messages", messages=user(SLOW))
        assert outline(events)[:2] == ["ping", "message_start"]
        return "".join(event.get("delta", {}).get("text", "") for event in events)

    clients = chat, completion, response, message, message_events
    with ThreadPoolExecutor(len(clients)) as pool:
        assert set(pool.map(lambda read: read(), clients)) == {"Here it is."}


async def test_a_request_that_is_not_yet_accepted_can_still_get_its_status(monkeypatch):
    monkeypatch.setattr(wire, "KEEP_ALIVE_SECONDS", 0)
    checks, sent = [], []

    async def refusing():
        while len(checks) < 3:
            await asyncio.sleep(0)
        raise InvalidRequest("the grammar took a while, and is wrong")
        yield

    async def send(message):
        sent.append(message)

    writers = {"write_keep_alive": bytes, "write_failure": bytes}
    stream = wire.EventStream(refusing(), is_accepted=lambda: checks.append(1), **writers)
    with pytest.raises(InvalidRequest):
        await stream({}, None, send)
    assert sent == []
