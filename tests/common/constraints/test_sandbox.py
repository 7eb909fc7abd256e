import asyncio
import contextlib
import json
from pathlib import Path

import psutil
import pytest

from enginebay.common.constraints import Constraint, sandbox
from enginebay.common.constraints.checks import Check
from enginebay.common.constraints.turn_request import request_turn
from enginebay.common.errors import Interrupted, InvalidRequest
from enginebay.common.limits import MIB, Limits
from enginebay.common.parsing import Formats
from tests.checkpoints import GRANITE, fetch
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


async def peak_of_forks(job):
    """The most memory that a fork held apart from the worker, and the job's outcome."""
    task, peak = asyncio.create_task(job), 0
    while (await asyncio.wait([task], timeout=0.005))[1]:
        with contextlib.suppress(psutil.Error):
            forks = [fork for worker in workers() for fork in worker.children()]
            peak = max([peak, *(fork.memory_full_info().uss for fork in forks)])
    return peak, task.exception()


async def test_the_limit_on_memory_counts_the_heap_that_a_large_vocabulary_left_free():
    tokenizer, limit = Path(fetch(GRANITE, weights=False), "tokenizer.json"), 96 * MIB
    box = sandbox.GrammarSandbox(tokenizer.read_text, [0], Limits(max_grammar_memory_bytes=limit))
    number = {"enum": list(range(30))}
    unions = [
        {"anyOf": [{"type": "object", "properties": {f"k{i}{j}": number}} for j in range(3)]}
        for i in range(16)
    ]
    # With `a?`, the count of repetitions would refuse the pattern before the limit did.
    pattern = {"type": "string", "pattern": f"^{'(a|)' * 30_000}$"}
    try:
        for schema in ({"allOf": unions}, pattern):
            request = request_turn(Formats(), Constraint("json_schema", json.dumps(schema)))
            peak, refusal = await peak_of_forks(box.compile(request))
            # The rest is the worker's own pages, which a fork copies as it writes to them.
            assert 0 < peak // MIB < limit // MIB + 24
            assert "max_grammar_memory_bytes" in str(refusal)
    finally:
        await box.close()
