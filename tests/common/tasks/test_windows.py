"""Entities in texts of many windows, on an engine that errs at a window's edges."""

import re

import numpy as np
import pytest
import transformers as hf
from hypothesis import given, settings
from hypothesis import strategies as st

from enginebay.common.config.resolve import resolve
from enginebay.common.config.schema import ModelSpec
from enginebay.common.engine import Engine, EngineInfo, Feature
from enginebay.common.engine.tensor import Tensor
from enginebay.common.pipeline.codec import Codec
from enginebay.common.pipeline.model import Model
from enginebay.common.tasks.entities import (
    LabeledWindow,
    find_entities,
    read_entities,
    window_starts,
)
from enginebay.common.text import windows
from tests.common.tasks.support import WINDOW, build

LABELS = {0: "O", 1: "B-X", 2: "I-X"}


class Tagger(Engine):
    """An entity is an `X` and the `x`s after it. The two tokens at either edge are missed."""

    def __init__(self, tokenizer):
        self._begin, self._inside = tokenizer.convert_tokens_to_ids(["X", "x"])
        self.info = EngineInfo(
            version="",
            features=frozenset({Feature.CLASSIFY_TOKENS}),
            context_length=WINDOW,
            vocab_size=len(tokenizer),
            hidden_size=0,
            device="cpu",
            dtype="float32",
        )

    async def pool(self, request):
        ids = np.array(request.token_ids)
        assert len(ids) <= WINDOW
        labels = (ids == self._begin) + 2 * (ids == self._inside)
        labels[:3] = labels[-3:] = 0
        return Tensor.from_numpy(10 * np.eye(3, dtype=np.float32)[labels])


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tagger")
    build(folder, hf.AutoModelForTokenClassification, id2label=LABELS)
    config = resolve(ModelSpec(model=str(folder)), "transformers")
    codec = Codec.load(config)
    return Model(config, codec, Tagger(codec.tokenizer.hf))


@settings(derandomize=True, deadline=None)
@given(st.lists(st.tuples(st.integers(0, 30), st.integers(0, 50)), max_size=8))
async def test_each_entity_is_found_whole_and_once(model, lengths):
    middle = "".join("é " * gap + "X " + "x " * length for gap, length in lengths)
    text = f"東 a {middle}a a"
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(windows, "WINDOW_CHARS", 50)
        patch.setattr(windows, "MARGIN", 8)
        found = await find_entities(model, text, 0.9)
    assert [(e.start, e.end, e.text.encode()) for e in found] == [
        (*match.span(), match[0]) for match in re.finditer(b"X( x)*", text.encode())
    ]


def test_windows_that_see_an_entity_differently_do_not_split_it():
    first = LabeledWindow(0, np.array([0, 0, 0, 0, 1, 2, 2, 0]), np.ones(8))
    second = LabeledWindow(2, np.array([0, 0, 0, 1, 2, 0, 0, 0]), np.ones(8))
    spans = np.array([(index, index + 1) for index in range(10)])
    assert len(read_entities("abcdefghij", spans, [first, second], LABELS)) == 1


@pytest.mark.parametrize("room", [1, 3, 4, 9])
def test_windows_cover_every_token_and_none_is_idle(room):
    for count in range(40):
        windows = [range(start, min(start + room, count)) for start in window_starts(count, room)]
        assert set().union(*windows) == set(range(count))
        assert len({window.stop for window in windows}) == len(windows)
