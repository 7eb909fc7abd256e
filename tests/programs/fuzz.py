"""Seeded fuzzers for the readers of schemas, GBNF and requests.

Run `python -m tests.programs.fuzz --help`.

Each is a function of a seed that raises on a fault, so a seed is all that it takes to repeat one.
"""

import argparse
import contextlib
import copy
import itertools
import json
import random
import re
import sys
import time
import traceback

import grpc
import jsonschema

from enginebay.common.constraints import Constraint, ToolChoice
from enginebay.common.constraints.checks import OutputWatcher, run_checks
from enginebay.common.errors import InvalidRequest, SchemaViolation
from enginebay.common.parsing import TOOL_FORMATS, OutputParser
from enginebay.services.localai import backend_pb2 as pb
from tests.checkpoints import GRANITE, fetch
from tests.common.constraints.grammar.test_constraints import JSON_OBJECT
from tests.common.constraints.support import vocabulary
from tests.common.parsing.support import parse, tool
from tests.harness import WEATHER, Code, chat
from tests.programs import heavy

ODD_VALUES = [
    None,
    True,
    False,
    0,
    -1,
    2**70,
    1e308,
    0.5,
    "",
    "a",
    "#",
    "\0",
    "\ud800",
    [],
    {},
    [[]],
]
ODD_VALUES += [{"type": "text"}, ["a", 1], {"a": None}, "data:image/png;base64,AAAA"]
TYPES = ["string", "integer", "number", "boolean", "null", "array", "object"]
PATTERNS = ["^a", "b$", r"\bx", "^[a-c]{1,2}$", "^a$|^b$", "(?=a).", r"^(a)\1$", "^(?!a)[ab]$"]


def random_schema(rng, depth=2):
    def sub():
        return random_schema(rng, depth - 1)

    def some(values):
        return rng.sample(values, rng.randint(1, min(3, len(values))))

    def small():
        return rng.randint(0, 3)

    makers = {
        "type": lambda: rng.choice([rng.choice(TYPES), some(TYPES)]),
        "enum": lambda: some(["a", "ab", 1, 12, 1.0, True, None, [1], {"a": 1}]),
        "pattern": lambda: rng.choice(PATTERNS),
        "required": lambda: some("abc"),
        "uniqueItems": lambda: True,
        "$ref": lambda: "#/$defs/a",
        "multipleOf": lambda: 2,
        "dependentRequired": lambda: {"a": ["b"]},
        **dict.fromkeys(("minimum", "maximum", "minLength", "maxLength", "minItems"), small),
        **dict.fromkeys(("maxItems", "minProperties", "maxProperties"), small),
    }
    if depth:
        makers |= dict.fromkeys(("items", "additionalProperties", "propertyNames", "not"), sub)
        makers |= dict.fromkeys(("contains", "if", "then", "unevaluatedProperties"), sub)
        makers |= dict.fromkeys(("anyOf", "oneOf", "allOf", "prefixItems"), lambda: [sub(), sub()])
        makers["properties"] = lambda: {key: sub() for key in some("abc")}
        makers["patternProperties"] = lambda: {key: sub() for key in some(PATTERNS)}
    keywords = some(list(makers)) + some(["type", *list(makers)[:5]])[:1]
    if depth and rng.random() < 0.2:
        return {"items": {"enum": makers["enum"]()}, "uniqueItems": True} | sub()
    return {keyword: makers[keyword]() for keyword in keywords}


def damaged(rng, value):
    """A copy in which one part is another value, or is gone."""
    value = node = copy.deepcopy(value)
    while True:
        key = rng.choice(list(node) if isinstance(node, dict) else range(len(node)))
        if not (isinstance(node[key], dict | list) and node[key]) or rng.random() < 0.3:
            break
        node = node[key]
    if rng.random() < 0.1:
        del node[key]
    else:
        node[key] = rng.choice(ODD_VALUES)
    return value


def fuzz_schema(seed):
    """A schema is refused or compiled, and output that is passed as valid is valid."""
    rng, words = random.Random(seed), vocabulary("plain")
    schema, name = random_schema(rng), rng.choice([None, None, "hermes", "qwen3_xml", "gemma4"])
    if name:
        schema = {"type": "object", "properties": {"x": schema}, "required": ["x"]}
    schema["$defs"] = {"a": {"items": {"$ref": "#/$defs/a"}, "maxItems": 2, "maxLength": 2}}
    if is_damaged := rng.random() < 0.3:
        schema = damaged(rng, schema)
    tools = [tool("f")]
    tools[0]["function"]["parameters"] = schema
    with contextlib.suppress(InvalidRequest):
        if name:
            grammar = words.compiler(name).build(tools=tools, choice=ToolChoice("named", "f"))
        else:
            grammar = words.compiler().build(Constraint("json_schema", json.dumps(schema)))
        if is_damaged or (text := try_walk(words, grammar.lark, seed)) is None:
            return
        if re.search(r"[eE][+-]?\d{3}", text):  # The parser keeps what no float holds as text.
            return
        parser = name and OutputParser(TOOL_FORMATS[name], None, prompt="", tools=tools)
        with contextlib.suppress(SchemaViolation):
            run_checks(OutputWatcher(grammar.unenforced, parser).feed(text, None, is_last=True))
            value = parse(text, name, tools=tools).calls[0][1] if name else json.loads(text)
            assert jsonschema.Draft202012Validator(schema).is_valid(value), (schema, text)


def try_walk(words, lark, seed):
    """A random walk may not end, and a grammar may have dead ends, which engines report."""
    with contextlib.suppress(AssertionError):
        return words.walk(lark, seed, limit=120)


def damaged_text(rng, text, pieces):
    for _ in range(rng.randint(1, 3)):
        start = rng.randrange(len(text) + 1)
        text = text[:start] + rng.choice(pieces) + text[start + rng.choice([0, 0, 1, 4]) :]
    return text


def fuzz_gbnf(seed):
    rng = random.Random(seed)
    pieces = [*'()[]{}|*+?."\\^-#\n ', "root", "value", "{2}", "{0,999999999}", "::=", '""', "[^]"]
    pieces += [r"\x00", r"\uD800", r"\U00110000", "<|im_end|>", "é", "\ud800", "{3,}", " ws "]
    source = rng.choice([JSON_OBJECT, 'root ::= "a" [b-c]* value?\nvalue ::= ("(" root ")" | .)'])
    with contextlib.suppress(InvalidRequest):
        vocabulary("plain").compiler().build(Constraint("gbnf", damaged_text(rng, source, pieces)))


def http_bodies():
    function, schema = WEATHER["function"], WEATHER["function"]["parameters"]
    user = {"role": "user", "content": [{"type": "text", "text": "Hi"}]}
    call = {"id": "c", "type": "function", "function": {"name": "get_weather", "arguments": "{}"}}
    turns = [user, {"role": "assistant", "tool_calls": [call]}]
    turns.append({"role": "tool", "tool_call_id": "c", "content": "Sun"})
    use = {"type": "tool_use", "id": "c", "name": "get_weather", "input": {}}
    result = {"type": "tool_result", "tool_use_id": "c", "content": user["content"]}
    items = [{"role": "user", "content": [{"type": "input_text", "text": "Hi"}]}]
    items.append({"type": "function_call", "call_id": "c", **call["function"]})
    items.append({"type": "function_call_output", "call_id": "c", "output": "Sun"})
    sampling = {"temperature": 1, "top_p": 1, "top_k": 3, "seed": 1, "stream": False}
    sampling |= {"logit_bias": {"1": 1}, "min_tokens": 0, "thinking_token_budget": 2}
    return {
        "/v1/chat/completions": sampling
        | {"messages": turns, "tools": [WEATHER], "tool_choice": "auto", "n": 2, "stop": ["x"]}
        | {"response_format": {"type": "json_schema", "json_schema": {"schema": schema}}}
        | {"logprobs": True, "top_logprobs": 1, "chat_template_kwargs": {"a": 1}},
        "/v1/completions": sampling
        | {"prompt": ["Hi", [1]], "max_tokens": 3, "logprobs": 1, "echo": False, "suffix": None}
        | {"structured_outputs": {"choice": ["a", "b"]}},
        "/v1/responses": sampling
        | {"input": items, "instructions": "Hi", "tools": [{"type": "function", **function}]}
        | {"text": {"format": {"type": "json_schema", "name": "a", "schema": schema}}}
        | {"reasoning": {"effort": "low"}, "tool_choice": "auto", "max_output_tokens": 9},
        "/v1/messages": sampling
        | {"max_tokens": 9, "system": user["content"], "tool_choice": {"type": "any"}}
        | {"tools": [{"name": "get_weather", "input_schema": schema}], "stop_sequences": ["x"]}
        | {
            "messages": [
                user,
                {"role": "assistant", "content": [use]},
                user | {"content": [result]},
            ]
        },
        "/tokenize": {"messages": turns, "tools": [WEATHER], "return_token_strs": True},
        "/detokenize": {"tokens": [1, 2]},
    }


def fuzz_request(seed, target):
    """Whatever is wrong with a request, the error is the caller's and never the server's."""
    rng = random.Random(seed)
    path, body = rng.choice(list(http_bodies().items()))
    body = damaged(rng, body)
    status, reply = target.post(path, body)
    assert status < 500 and b"internal error" not in reply, (path, body, reply)

    options = chat("Hi", {"role": "assistant", "tool_calls": "[]"}, tools=[WEATHER], Tokens=3)
    options.MergeFrom(pb.PredictOptions(LogitBias='{"1": 1}', Temperature=1, Metadata={"a": "b"}))
    pieces = [bytes([byte]) for byte in range(256)]
    data = damaged_text(rng, options.SerializeToString(), pieces)
    method = rng.choice(["Predict", "TokenizeString", "Detokenize", "Score", "Embedding"])
    try:
        target.server.channel.unary_unary(f"/backend.Backend/{method}")(data)
    except grpc.RpcError as error:
        assert error.code() in (Code.INVALID_ARGUMENT, Code.NOT_FOUND), (data, error.details())


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("reader", choices=["schema", "gbnf", "request"])
    parser.add_argument("--minutes", type=float, default=3)
    parser.add_argument("--seed", type=int, default=0)
    args, num_faults = parser.parse_args(), 0
    with contextlib.ExitStack() as stack:
        needs_server = args.reader == "request"
        extra = (
            [stack.enter_context(heavy.target(fetch(GRANITE, weights=False)))]
            if needs_server
            else []
        )
        deadline = time.monotonic() + 60 * args.minutes
        for seed in itertools.count(args.seed):
            if time.monotonic() > deadline:
                break
            try:
                globals()[f"fuzz_{args.reader}"](seed, *extra)
            except Exception as error:
                num_faults += 1
                sys.stdout.write(f"seed {seed}: {traceback.format_exception_only(error)[-1]!a}\n")
    sys.stdout.write(f"{seed - args.seed} inputs, {num_faults} faults\n")
    sys.exit(bool(num_faults))


if __name__ == "__main__":
    main()
