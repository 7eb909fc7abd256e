"""Output that breaks a rule which no grammar enforces is reported, on every protocol."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest

from enginebay.services.http.shared.wire import KEEP_ALIVE_SECONDS
from tests.harness import Code, chat, raw, refused, script, tool
from tests.programs import heavy

pytestmark = pytest.mark.long

UNIQUE = {"type": "array", "uniqueItems": True}
TAGS = {"type": "object", "properties": {"tags": UNIQUE}}


@pytest.fixture(scope="module")
def target(tokenizer_only):
    with heavy.target(tokenizer_only, "reasoning_format:think") as target:
        yield target


def call(tags):
    return f"<tool_call>\n{json.dumps({'name': 'f', 'arguments': {'tags': tags}})}\n</tool_call>"


@pytest.mark.parametrize("opening", ["", "<think>"])
def test_a_raw_answer_after_any_thought(target, opening):
    def options(text):
        thought = "Hm.</think>" if opening else ""
        return raw(script(thought + text) + opening, Grammar=json.dumps(UNIQUE))

    assert target.server.predict(options("[1, 2]")).message.endswith("[1, 2]")
    with refused(Code.INVALID_ARGUMENT, "uniqueItems"):
        target.server.stream(options("[1, 1]"))


def test_only_a_strict_or_required_call_is_validated(target):
    predict, plain = target.server.predict, [tool("f", "", tags=UNIQUE)]
    strict = [tool("f", "", strict=True, tags=UNIQUE)]
    assert predict(chat(script(call([1, 1])), tools=plain)).calls == [("f", {"tags": [1, 1]})]
    assert predict(chat(script(call([1, 2])), tools=strict)).calls == [("f", {"tags": [1, 2]})]
    for fields in ({"tools": strict}, {"tools": plain, "ToolChoice": "required"}):
        with refused(Code.INVALID_ARGUMENT, "the call to 'f'", "/tags"):
            predict(chat(script(call([1, 1])), **fields))


def test_a_strict_tool_keeps_the_response_format_but_not_localais_own_grammar(target):
    predict, strict = target.server.predict, [tool("f", "", strict=True, tags=UNIQUE)]
    with refused(Code.INVALID_ARGUMENT, "the answer"):
        predict(chat(script('{"tags": [1, 1]}'), tools=strict, Grammar=json.dumps(TAGS)))
    assert predict(chat(script(call([1])), tools=strict, Grammar=json.dumps(TAGS))).calls
    assert predict(chat(script("Hi"), tools=strict, Grammar="root ::= missing")).content == "Hi"


def test_a_schema_in_metadata_outranks_the_grammar(target):
    fields = {"Metadata": {"json_schema": json.dumps(TAGS)}, "Grammar": "root ::= missing"}
    assert target.server.predict(chat(script('{"tags": [1]}'), **fields)).message == '{"tags": [1]}'
    with refused(Code.INVALID_ARGUMENT, "the answer"):
        target.server.predict(chat(script('{"tags": [1, 1]}'), **fields))


def test_the_response_formats_gbnf_is_told_from_a_call_grammar(target):
    """Neither grammar compiles, so only one that is used fails the request."""
    predict, tools = target.server.predict, [tool("f", "", strict=True), tool("g", "")]
    for_answer = "root ::= root-0\nroot-0 ::= missing"
    with refused(Code.INVALID_ARGUMENT, "missing"):
        predict(chat(script("Hi"), tools=tools, Grammar=for_answer))
    for_call = for_answer + '\nroot-0-name ::= "\\"g\\""'
    assert predict(chat(script("Hi"), tools=tools, Grammar=for_call)).content == "Hi"


@pytest.mark.parametrize("stream", [False, True])
def test_over_http(target, stream):
    """In a stream, a keep-alive has sent the status before the output comes."""
    prompt = script('{"tags": [1, 1]}', delay=2 * KEEP_ALIVE_SECONDS if stream else 0)
    messages = [{"role": "user", "content": prompt}]
    format = {"type": "json_schema", "schema": TAGS}
    chat_format = {"type": "json_schema", "json_schema": {"name": "t", "schema": TAGS}}
    bodies = {
        "/v1/chat/completions": {"messages": messages, "response_format": chat_format},
        "/v1/responses": {"input": messages, "text": {"format": format | {"name": "t"}}},
        "/v1/messages": {
            "messages": messages,
            "max_tokens": 99,
            "output_config": {"format": format},
        },
    }
    with ThreadPoolExecutor(len(bodies)) as pool:
        replies = pool.map(
            lambda path: target.post(path, bodies[path] | {"stream": stream}), bodies
        )
    for path, (status, reply) in zip(bodies, replies, strict=True):
        assert status == (200 if stream else 400), path
        last = reply.splitlines()[-2].removeprefix(b"data: ") if stream else reply
        failure = json.loads(last)
        assert (
            "breaks the schema's uniqueItems"
            in failure.get("response", failure)["error"]["message"]
        )
