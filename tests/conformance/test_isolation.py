"""One request never harms another."""

import base64
import io
import json
import math
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest
from PIL import Image

from tests.conformance.usage import wait_until_idle
from tests.harness import Code, chat, raw, refused

STORY = "Once upon a time"
EXPLODING = "root ::= a\n" + 'a ::= a a a | a a | [a-z ] | ""\n'
DOUBLING = "root ::= r0\n" + "".join(f"r{i} ::= r{i + 1} r{i + 1}\n" for i in range(60))
SAMPLERS = "Temperature TopP MinP TypicalP Penalty FrequencyPenalty PresencePenalty".split()  # noqa: SIM905

MUST_BE_REFUSED = {
    **{f"{field} NaN": {"Temperature": 1, field: math.nan} for field in SAMPLERS},
    "infinite temperature": {"Temperature": math.inf},
    "negative temperature": {"Temperature": -1},
    "negative penalty": {"Penalty": -1},
    "bias beyond the vocabulary": {"LogitBias": '{"49152": 1}'},
    "bias on a negative id": {"LogitBias": '{"-1": 1}'},
    "bias that is no JSON": {"LogitBias": "{"},
    "deep JSON": {"Tools": "[" * 100_000},
    "deep schema": {"Grammar": '{"items":' * 5000 + "{}" + "}" * 5000},
    "deep GBNF": {"Grammar": "root ::= " + "(" * 50_000 + '"a"' + ")" * 50_000},
    "remote reference": {"Grammar": '{"$ref": "http://127.0.0.1:1/schema.json"}'},
    "empty prompt": {"prompt": ""},
    "too many alternatives": {"TopLogprobs": 1000},
}
MAY_BE_ANSWERED = {
    "tiny temperature": {"Temperature": 1e-30},
    "small temperature": {"Temperature": 2e-5},
    "huge temperature": {"Temperature": 1e6},
    "tiny top-p": {"Temperature": 1, "TopP": 1e-30},
    "full min-p": {"Temperature": 1, "MinP": 1},
    "huge top-k": {"Temperature": 1, "TopK": 2**31 - 1},
    "huge penalties": {"Penalty": 1e6, "FrequencyPenalty": -1e6, "PresencePenalty": 1e6},
    "tiny penalty": {"Temperature": 1, "Penalty": 2e-6},
    "huge bias": {"Temperature": 1, "LogitBias": '{"5": 1e300, "6": 1e300}'},
    "everything banned": {"LogitBias": json.dumps(dict.fromkeys(range(49152), -1e30))},
    "negative seed": {"Temperature": 1, "Seed": -(2**31)},
    "left recursion": {"Grammar": 'root ::= root "a" | "b"'},
    "endless recursion": {"Grammar": "root ::= root"},
    "ambiguous grammar": {"Grammar": EXPLODING},
    "doubling grammar": {"Grammar": DOUBLING + 'r60 ::= "a"'},
    "huge repetition": {"Grammar": 'root ::= ([a-z]{1,9999} "x"){9999}'},
    "empty stop string": {"StopPrompts": [""]},
}


@pytest.fixture
def witness(smollm, reference):
    """A greedy request that runs beside the test's own, and must not notice them."""
    expected = reference.decode(reference.generate(reference.encode(STORY), 16))
    stream = smollm.call("PredictStream", raw(STORY, Tokens=16))
    yield
    assert b"".join(reply.message for reply in stream).decode() == expected


def outcome(server, fields):
    try:
        server.predict(raw(**{"prompt": STORY, "Tokens": 3} | fields))
    except grpc.RpcError as error:
        return error.code(), error.details()
    return Code.OK, ""


def outcomes(server, cases):
    with ThreadPoolExecutor(len(cases)) as pool:
        return dict(zip(cases, pool.map(lambda f: outcome(server, f), cases.values()), strict=True))


def test_bad_requests_get_a_callers_error(smollm, witness):
    found = outcomes(smollm, MUST_BE_REFUSED)
    assert {name: end for name, end in found.items() if end[0] != Code.INVALID_ARGUMENT} == {}


def test_extreme_requests_get_an_answer_or_a_callers_error(smollm, witness):
    found = outcomes(smollm, MAY_BE_ANSWERED)
    allowed = (Code.OK, Code.INVALID_ARGUMENT)
    assert {name: end for name, end in found.items() if end[0] not in allowed} == {}


def test_a_reader_that_stalls_holds_up_nobody_and_loses_nothing(smollm, witness):
    stalled = smollm.call("PredictStream", chat("Count to ten.", Tokens=12, IgnoreEOS=True))
    assert smollm.predict(raw(STORY, Tokens=14)).tokens == 14
    assert list(stalled)[-1].tokens == 12


def test_200_streams_cancelled_at_once_leave_the_engine_idle(smollm, witness):
    streams = [smollm.call("PredictStream", raw(f"{i}:", IgnoreEOS=True)) for i in range(200)]
    next(streams[0])
    for stream in streams:
        stream.cancel()
    smollm.wait_for_state("READY", timeout=60)
    wait_until_idle(smollm)


def check_refused_beside_another(server, options, *words):
    alone = server.predict(raw(STORY, Tokens=3)).message
    beside = server.future("Predict", raw(STORY, Tokens=3))
    with refused(Code.INVALID_ARGUMENT, *words):
        server.predict(options)
    assert beside.result().message.decode() == alone


def test_a_template_that_raises(granite):
    options = chat("Hi", Metadata={"chat_template_kwargs": '{"documents": 5}'})
    check_refused_beside_another(granite, options, "chat template")


def test_an_image_bomb(smolvlm):
    file = io.BytesIO()
    Image.new("1", (12_000, 12_000)).save(file, "PNG")
    options = chat("Hi", Images=[base64.b64encode(file.getvalue()).decode()])
    check_refused_beside_another(smolvlm, options, "Images[0]", "max_image_pixels")
