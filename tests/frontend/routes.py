"""One user turn through each of LocalAI's chat routes, read as that route's clients read it."""

import json

from tests.frontend.frontend import Turn


def openai_chat(localai, model, text, stream, tools=(), **fields):
    fields |= {"tools": tools} if tools else {}
    return localai.chat(model, text, stream=stream, **fields)


def responses(localai, model, text, stream, tools=(), max_tokens=512, **fields):
    fields |= {"tools": [{"type": "function", **t["function"]} for t in tools]} if tools else {}
    fields |= {"model": model, "input": text, "max_output_tokens": max_tokens}
    if stream:
        events = list(localai.openai.responses.create(stream=True, **fields))
        reply = events[-1].response
        items = [event.item for event in events if event.type == "response.output_item.done"]
        content = "".join(e.delta for e in events if e.type == "response.output_text.delta")
        assert content.strip() == reply.output_text.strip()
    else:
        reply = localai.openai.responses.create(**fields)
        items, content = reply.output, reply.output_text
    calls = [
        {"id": item.call_id, "name": item.name, "arguments": item.arguments}
        for item in items
        if item.type == "function_call"
    ]
    usage = (reply.usage.input_tokens, reply.usage.output_tokens)
    return Turn(content, tool_calls=calls, usage=usage)


def anthropic(localai, model, text, stream, tools=(), max_tokens=512, **fields):
    functions = [tool["function"] for tool in tools]
    fields |= {"model": model, "messages": [{"role": "user", "content": text}]}
    fields |= {"max_tokens": max_tokens}
    if functions:
        fields["tools"] = [
            {"name": f["name"], "description": f["description"], "input_schema": f["parameters"]}
            for f in functions
        ]
    if stream:
        return _read_anthropic_stream(localai.events("/v1/messages", **fields))
    reply = localai.post("/v1/messages", **fields)
    turn = Turn(usage=(reply["usage"]["input_tokens"], reply["usage"]["output_tokens"]))
    for block in reply["content"]:
        turn.content += block.get("text", "")
        turn.reasoning += block.get("thinking", "")
        if block["type"] == "tool_use":
            turn.tool_calls.append(block | {"arguments": json.dumps(block.get("input", {}))})
    return turn


def _read_anthropic_stream(events):
    turn = Turn()
    for event in events:
        delta, block = event.get("delta", {}), event.get("content_block", {})
        turn.content += delta.get("text", "")
        turn.reasoning += delta.get("thinking", "")
        if block.get("type") == "tool_use":
            turn.tool_calls.append(block | {"arguments": ""})
        if "partial_json" in delta:
            turn.tool_calls[-1]["arguments"] += delta["partial_json"]
        if "usage" in event:
            turn.usage = (event["usage"]["input_tokens"], event["usage"]["output_tokens"])
    return turn


def ollama(localai, model, text, stream, max_tokens=512):
    fields = {"model": model, "messages": [{"role": "user", "content": text}]}
    fields["options"] = {"num_predict": max_tokens}
    if stream:
        chunks = localai.events("/api/chat", **fields)
    else:
        chunks = [localai.post("/api/chat", stream=False, **fields)]
    content = "".join(chunk["message"]["content"] for chunk in chunks)
    return Turn(content, usage=(chunks[-1]["prompt_eval_count"], chunks[-1]["eval_count"]))


ROUTES = (openai_chat, responses, anthropic, ollama)
TOOL_ROUTES = ROUTES[:3]  # LocalAI does not pass on the tools of an Ollama request.
