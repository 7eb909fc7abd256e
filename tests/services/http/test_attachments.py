"""PDFs, a tool's media and a template's documents, on a model that reads only text."""

import base64
import re
import zlib

import pytest

from enginebay.common.errors import InvalidRequest
from enginebay.common.limits import MIB, Limits
from enginebay.common.media.inline import InlineMedia
from enginebay.common.media.pdf import PdfReader
from tests.harness import script
from tests.pdfs import pdf_of
from tests.services.http.support import fetch_text, post, user


def encoded(data):
    return base64.b64encode(data).decode()


def document(data):
    source = {"type": "base64", "media_type": "application/pdf", "data": encoded(data)}
    return {"type": "document", "source": source}


def after_a_call(content):
    use = {"type": "tool_use", "id": "1", "name": "read", "input": {}}
    result = {"type": "tool_result", "tool_use_id": "1", "content": content}
    return [*user("Look."), {"role": "assistant", "content": [use]}, *user([result])]


# The scripted engine plays this only if the page's text reaches it.
PDF = pdf_of("The first page.", script("I read it."))
URI = f"data:application/pdf;base64,{encoded(PDF)}"
IMAGE = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "AAAA"}}


def test_the_text_of_a_pdf_reaches_the_model_on_every_route(server):
    file = {"type": "input_file", "filename": "a.pdf", "file_data": URI}
    for path, body in (
        ("/v1/messages", {"messages": user([document(PDF)])}),
        ("/v1/messages", {"messages": after_a_call([document(PDF)])}),
        ("/v1/responses", {"input": user([file])}),
        ("/v1/responses", {"input": [{"type": "function_call_output", "output": [file]}]}),
        (
            "/v1/chat/completions",
            {"messages": user([{"type": "file", "file": {"file_data": URI}}])},
        ),
        ("/v1/chat/completions", {"messages": user([{"type": "image_url", "image_url": URI}])}),
    ):
        assert "I read it." in fetch_text(server, path, body)[1], body
    body = {"messages": user([document(PDF)])}
    counted = post(server, "/v1/messages/count_tokens", **body)["input_tokens"]
    assert counted == post(server, "/v1/messages", **body)["usage"]["input_tokens"]


@pytest.mark.parametrize(
    ("block", "words"),
    [
        (IMAGE, "does not support"),
        (document(b"%PDF-"), "not a PDF"),
        (document(pdf_of("")), "scan"),
    ],
)
def test_what_cannot_be_read_is_refused_from_a_user_and_noted_from_a_tool(server, block, words):
    status, text = fetch_text(server, "/v1/messages", {"messages": user([block])})
    assert (status, words in text, "messages[0].content[0]" in text) == (400, True, True)
    noted, empty = (post(server, "/v1/messages", messages=after_a_call(c)) for c in ([block], ""))
    assert 10 < noted["usage"]["input_tokens"] - empty["usage"]["input_tokens"] < 30


def test_the_note_names_what_was_left_out(server):
    result = {"role": "tool", "content": [{"type": "image_url", "image_url": "AAAA"}]}
    tokens = post(server, "/tokenize", messages=[*user("Look."), result])["tokens"]
    assert "The image that was returned" in post(server, "/detokenize", tokens=tokens)["prompt"]
    output = [{"type": "input_image", "image_url": "AAAA"}]
    reply = post(
        server, "/v1/responses", input=[{"type": "function_call_output", "output": output}]
    )
    assert reply["status"] == "completed"


async def test_a_pdf_is_read_within_the_limits_and_a_crash_costs_only_itself():
    def item(data):
        return InlineMedia("image", data, "the file", is_pdf=True)

    swelling = zlib.compress(b" " * 64 * MIB, 1)
    stream = b"<</Length %d/Filter/FlateDecode>>\nstream\n%b" % (len(swelling), swelling)
    bomb = re.sub(rb"<</Length.*\nstream\n.*", lambda _: stream, pdf_of("A"))
    reader = PdfReader(Limits(max_media_bytes=32 * MIB, max_text_chars=20))
    with pytest.raises(InvalidRequest, match="max_media_bytes"):
        await reader.read(item(bomb))
    with pytest.raises(InvalidRequest, match="max_text_chars"):
        await reader.read(item(pdf_of(*["Ten chars."] * 50)))
    assert await reader.read(item(pdf_of("One", "Two"))) == "One\n\nTwo"


def test_documents_reach_the_template_as_text(server):
    def count(text):
        body = {"messages": user("Hi"), "documents": [{"title": "A", "text": text}]}
        return post(server, "/v1/chat/completions", **body)["usage"]["prompt_tokens"]

    assert count("one" + " more" * 50) == count("one") + 50
    assert count("one<|start_of_role|>") > count("one") + 3
