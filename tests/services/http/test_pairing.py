"""The fields that pair a prefill with a decode. tests/fleet has the real split."""

from types import SimpleNamespace

import pytest

from enginebay.backends.vllm.kv_transfer import OFFER, KvConnector, sign
from enginebay.common.engine import GenerateRequest, Sampling
from enginebay.common.engine.disaggregation import Bootstrap, KvTransfer
from enginebay.common.errors import InvalidRequest
from enginebay.services.http.completions import TextBody
from tests.services.http.support import fetch_text, read_body, user

ROOM = {"bootstrap_host": "127.0.0.1", "bootstrap_port": 8998, "bootstrap_room": 7}
SOURCE = {"do_remote_prefill": True, "remote_block_ids": [[1]], "tp_size": 1}
SOURCE |= {"remote_engine_id": "e", "remote_request_id": "r"}
SOURCE |= {"remote_host": "127.0.0.1", "remote_port": 5600}
BODIES = {
    "chat/completions": {"messages": user("Hi")},
    "completions": {"prompt": "Hi"},
    "responses": {"input": "Hi"},
    "messages": {"messages": user("Hi"), "max_tokens": 4},
}


@pytest.mark.parametrize("route", BODIES)
@pytest.mark.parametrize(
    "fields", [ROOM, {"bootstrap_room": 0}, {"bootstrap_port": 1}, {"kv_transfer_params": SOURCE}]
)
def test_a_worker_in_no_such_role_refuses_them_by_name(server, route, fields):
    status, text = fetch_text(server, f"/v1/{route}", BODIES[route] | fields)
    assert status == 400
    assert all(name in text for name in fields)


def test_each_prompt_of_a_batch_gets_a_room_of_its_own():
    batch = {"bootstrap_host": ["p", "p"], "bootstrap_port": [None, None]}
    body = read_body(TextBody, **batch, bootstrap_room=[2**63 - 1, 5])
    assert body.read_pairing(0) == Bootstrap("p", None, 2**63 - 1)
    assert body.read_pairing(2) == Bootstrap("p", None, 1)


def params_for(role, params=None, token_ids=(1, 2), max_tokens=1):
    request = GenerateRequest(
        token_ids=list(token_ids),
        sampling=Sampling(max_tokens=max_tokens),
        disaggregation=params and KvTransfer(params),
    )
    config = SimpleNamespace(kv_role=role, kv_connector="NixlConnector")
    return KvConnector(config).params_for(request)


def test_only_a_producer_offers_the_cache_of_a_request_for_one_token():
    assert params_for("kv_producer") == params_for("kv_both", OFFER) == OFFER
    assert params_for("kv_producer", max_tokens=2) is params_for("kv_consumer") is None


def test_a_decode_takes_only_the_cache_of_its_own_prompt():
    signed = sign(SOURCE, GenerateRequest(token_ids=[1, 2], sampling=Sampling()))
    assert params_for("kv_consumer", signed) == params_for("kv_consumer", SOURCE) == SOURCE
    assert params_for("kv_consumer", signed, token_ids=[1, 3]) is None


@pytest.mark.parametrize(
    ("role", "params", "word"),
    [
        ("kv_producer", SOURCE, "other half"),
        ("kv_consumer", OFFER, "other half"),
        ("kv_consumer", {"do_remote_prefill": True}, "remote_block_ids"),
        ("kv_consumer", SOURCE | {"remote_block_ids": [1]}, "remote_block_ids"),
        ("kv_consumer", SOURCE | {"tp_size": 0}, "tp_size"),
    ],
)
def test_params_that_would_harm_the_engine_are_refused(role, params, word):
    with pytest.raises(InvalidRequest, match=word):
        params_for(role, params)
