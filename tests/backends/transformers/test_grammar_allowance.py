"""A request's allowance of time for masks does not grow with its `n`."""

import itertools
from types import SimpleNamespace

import pytest

from enginebay.backends.transformers.sample import grammar
from enginebay.common.errors import InvalidRequest
from tests.common.constraints.support import vocabulary


def test_a_slow_grammar_passes_alone_and_fails_in_32_sequences(monkeypatch):
    clock = itertools.count(step=0.04)
    monkeypatch.setattr(grammar, "time", SimpleNamespace(thread_time=lambda: next(clock)))
    words = vocabulary("plain")
    factory = grammar.MatcherFactory(None, 0)
    monkeypatch.setattr(factory, "_load_tokenizer", lambda: words.tokenizer)
    text = 'start: "a"+'
    lone = factory.compile(text.encode().decode(), ())
    siblings = [factory.compile(text, ()) for _ in range(32)]

    def write(matcher):
        for _ in range(20):
            matcher.advance(words.backend.token_to_id("a"))

    write(lone)
    with pytest.raises(InvalidRequest, match="over 12 ms a token"):
        write(siblings[0])
