"""Prefill and decode apart, behind the real smg: vLLM with NIXL, and SGLang with Mooncake.

A second prefill has other weights. The decode's text changes with it, which shows that the cache
moved; a count of cached tokens would not, as the decode may only repeat the prefill's.
"""

import contextlib
import json
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import openai
import pytest

from enginebay.services.localai.client import free_address
from tests.fleet.support import engine_args, save_llama
from tests.harness import wait_until
from tests.services.http.support import fetch_text, post, run_http, user
from tests.services.router.support import run_gateway

GREEDY = {"model": "m", "temperature": 0, "max_tokens": 16}
SCHEMA = {"type": "object", "properties": {"a": {"enum": ["x", "y"]}}, "required": ["a"]}
SCHEMA |= {"additionalProperties": False}


def story(topic):
    return f"Of {topic}. " + " ".join(f"The {n}th day was long." for n in range(30))


def run_half(engine, model, is_prefill):
    port = free_address().rpartition(":")[2]
    if engine == "vllm":
        role = "kv_producer" if is_prefill else "kv_consumer"
        transfer = {"kv_connector": "NixlConnector", "kv_role": role, "kv_buffer_device": "cpu"}
        transfer["kv_connector_extra_config"] = {"enforce_handshake_compat": False}  # The control.
        args = {"kv_transfer_config": transfer}
        env = {"VLLM_NIXL_SIDE_CHANNEL_PORT": port, "VLLM_HOST_IP": "127.0.0.1"}
        env |= {"UCX_TLS": "tcp", "UCX_NET_DEVICES": "lo", "GLOO_SOCKET_IFNAME": "lo"}
    else:
        args = {"disaggregation_mode": "prefill", "disaggregation_bootstrap_port": int(port)}
        if not is_prefill:
            args = {"disaggregation_mode": "decode"}
            args["disaggregation_decode_retraction_backup"] = "cpu_tensor"
        env = {"MOONCAKE_PROTOCOL": "tcp"}
    flags = "--model", model, "--name", "m", *engine_args(engine, **args)
    return port, run_http(*flags, engine=engine, token="", env=env)


@pytest.fixture(scope="module")
def unsplit(llama):
    with run_http("--model", llama, "--name", "m", engine="transformers", token="") as server:
        yield server


@pytest.fixture(scope="module", params=["vllm", "sglang"])
def split(request, llama, tmp_path_factory):
    other = save_llama(tmp_path_factory.mktemp("other"), seed=1)
    halves = [(llama, False), (llama, True), (other, True)]
    ports, starts = zip(*(run_half(request.param, *half) for half in halves), strict=True)
    with contextlib.ExitStack() as stack, ThreadPoolExecutor() as pool:
        decode, *prefills = pool.map(stack.enter_context, starts)
        gateways = []
        for prefill, port in zip(prefills, ports[1:], strict=True):
            args = "--pd-disaggregation", "--prefill", f"http://{prefill.http_address}", port
            gateway = run_gateway([], *args, "--decode", f"http://{decode.http_address}")
            gateways.append(stack.enter_context(gateway))
            gateways[-1].wait_for_workers(2)
        yield SimpleNamespace(
            engine=request.param,
            gateway=gateways[0],
            control=gateways[1],
            prefill=prefills[0],
            decode=decode,
        )


def texts(server, route, **body):
    body = GREEDY | body
    if route == "responses":
        body["max_output_tokens"] = body.pop("max_tokens")
    reply = post(server, f"/v1/{route}", **body)
    if "choices" in reply:
        return [each.get("text") or each["message"]["content"] for each in reply["choices"]]
    return [part["text"] for part in reply.get("content") or reply["output"][0]["content"]]


@pytest.mark.parametrize("route", ["completions", "chat/completions", "responses", "messages"])
def test_the_split_gives_the_unsplit_text_from_the_prefills_cache(split, unsplit, route):
    def body(topic):
        text = story(f"{topic} {route}")
        return {"completions": {"prompt": text}, "responses": {"input": text}}.get(route) or {
            "messages": user(text)
        }

    assert texts(split.gateway, route, **body("cats")) == texts(unsplit, route, **body("cats"))
    assert texts(split.control, route, **body("dogs")) != texts(unsplit, route, **body("dogs"))


@pytest.mark.parametrize(
    ("route", "body"),
    [
        ("completions", {"prompt": [story("one"), story("another")]}),
        ("completions", {"prompt": "Hi"}),
        ("completions", {"prompt": story("one token"), "max_tokens": 1}),
        ("completions", {"prompt": story("penalties"), "repetition_penalty": 0.5}),
        ("completions", {"prompt": story("a pattern"), "regex": "[a-c]{3}-[0-9]{2}"}),
        ("chat/completions", {"messages": user(story("two choices")), "n": 2}),
    ],
)
def test_batches_penalties_and_grammars_hold(split, unsplit, route, body):
    assert texts(split.gateway, route, **body) == texts(unsplit, route, **body)


def test_a_stream_keeps_to_its_schema(split):
    format = {"type": "json_schema", "json_schema": {"name": "a", "schema": SCHEMA}}
    fields = GREEDY | {"max_tokens": 99, "stream": True, "response_format": format}
    chunks = split.gateway.client.chat.completions.create(messages=user(story("JSON")), **fields)
    text = "".join(chunk.choices[0].delta.content or "" for chunk in chunks)
    assert json.loads(text) in ({"a": "x"}, {"a": "y"})


def test_logprobs_cross_with_the_first_token(split, unsplit):
    def logprobs(server):
        body = GREEDY | {"messages": user(story("odds")), "logprobs": True, "top_logprobs": 2}
        entries = post(server, "/v1/chat/completions", **body)["choices"][0]["logprobs"]["content"]
        return [each["logprob"] for entry in entries for each in (entry, *entry["top_logprobs"])]

    assert logprobs(split.gateway) == pytest.approx(logprobs(unsplit), abs=1e-3)


def test_a_prompt_is_scored_rightly_or_not_at_all(split, unsplit):
    body = GREEDY | {"prompt": story("scores"), "echo": True, "logprobs": 1}
    if split.engine == "sglang":
        with pytest.raises(openai.BadRequestError, match="prompt logprobs"):
            split.gateway.client.post("/completions", body=body, cast_to=object)
        return
    ours, expected = (
        post(server, "/v1/completions", **body)["choices"][0]["logprobs"]["token_logprobs"][1:]
        for server in (split.gateway, unsplit)
    )
    assert ours == pytest.approx(expected, abs=1e-3)


def test_a_cancel_frees_both_halves(split):
    fields = GREEDY | {"max_tokens": 1500, "stream": True, "extra_body": {"ignore_eos": True}}
    before = split.decode.call("GetMetrics").tokens_generated
    with split.gateway.client.chat.completions.create(messages=user("Bye"), **fields) as stream:
        next(stream)
    wait_until(lambda: split.decode.state() == split.prefill.state() == "READY")
    assert split.decode.call("GetMetrics").tokens_generated - before < 1500


def test_wrong_fields_are_refused_and_harm_no_other_request(split, unsplit):
    body = GREEDY | {"prompt": story("mistakes")}
    room = {"bootstrap_host": "127.0.0.1", "bootstrap_room": 1}
    params = {"kv_transfer_params": {"do_remote_prefill": True}}
    cases = [(room, "bootstrap_"), (params, "kv_transfer_params")]
    for fields, word in cases if split.engine == "vllm" else [({}, "bootstrap_"), cases[1]]:
        status, text = fetch_text(split.decode, "/v1/completions", body | fields)
        assert (status, word in text) == (400, True), text
    # A prefill that has gone.
    host, port = free_address().split(":")
    gone = {"bootstrap_host": host, "bootstrap_port": int(port), "bootstrap_room": 2}
    if split.engine == "vllm":
        offer = post(split.prefill, "/v1/completions", **body | {"max_tokens": 1})
        elsewhere = {"remote_engine_id": "gone", "remote_port": int(port)}
        gone = {"kv_transfer_params": offer["kv_transfer_params"] | elsewhere}
    assert fetch_text(split.decode, "/v1/completions", body | gone)[0] == 500
    assert texts(split.gateway, "completions", **body) == texts(unsplit, "completions", **body)
    assert "restarted" not in split.decode.log + split.prefill.log
