import asyncio
import json

import psutil
import pytest

from enginebay.common.constraints import Constraint, sandbox
from enginebay.common.constraints.checks import Check
from enginebay.common.constraints.turn_request import request_turn
from enginebay.common.errors import Interrupted, InvalidRequest
from enginebay.common.limits import Limits
from enginebay.common.parsing import Formats
from tests.common.constraints.support import vocabulary

pytestmark = pytest.mark.long


def regex(pattern):
    return request_turn(Formats(), Constraint("regex", pattern))


def workers():
    return [p for p in psutil.Process().children() if "constraints.worker" in " ".join(p.cmdline())]


@pytest.fixture
async def grammars():
    words = vocabulary("plain")
    box = sandbox.GrammarSandbox(words.backend.to_str, [words.eos], Limits(max_grammar_seconds=1))
    assert not workers()
    yield box
    await box.close()
    assert not workers()


async def test_a_grammar_compiles_once_and_a_killed_worker_is_replaced(grammars, monkeypatch):
    monkeypatch.setattr(sandbox, "CACHE_ENTRIES", 2)
    first, *others = await asyncio.gather(*(grammars.compile(regex("a+")) for _ in range(8)))
    assert all(other is first for other in others)
    workers()[0].kill()
    assert await grammars.compile(regex("a+")) is first
    for pattern in ("b+", "c+"):
        assert pattern in (await grammars.compile(regex(pattern))).lark
    assert await grammars.compile(regex("a+")) is not first


async def test_a_validation_that_would_never_end_fails_alone(grammars):
    twice = {"allOf": [{"items": {"$ref": "#"}}] * 2, "unevaluatedItems": False}
    endless = grammars.check([Check("the answer", json.dumps(twice), "[" * 60 + "]" * 60)])
    refusal, grammar = await asyncio.gather(
        endless, grammars.compile(regex("a+")), return_exceptions=True
    )
    assert isinstance(refusal, InvalidRequest) and "max_grammar_seconds" in str(refusal)
    assert "a+" in grammar.lark
    await grammars.close()
    with pytest.raises(Interrupted):
        await grammars.compile(regex("b+"))
