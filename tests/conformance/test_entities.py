"""TokenClassify gives what transformers' pipeline gives, and misses nothing in a long text."""

import re

import pytest

from enginebay.services.localai import backend_pb2 as pb
from tests.checkpoints import NER, fetch
from tests.harness import Code, refused

TEXTS = [
    "My name is Wolfgang and I live in Berlin.",
    "🌸 Grüße! José Ñúñez flew from São Paulo to 東京 with Zoë Kravitz of Société Générale.",
    "Nothing is named here.",
]
WINDOW = 64


@pytest.fixture(scope="module")
def original():
    from transformers import pipeline

    return pipeline("token-classification", fetch(NER), aggregation_strategy="simple", device="cpu")


@pytest.fixture
def tagger(load):
    return load(NER, Type="TokenClassification", MaxModelLen=WINDOW)


def find(server, text, **fields):
    entities = server.call("TokenClassify", pb.TokenClassifyRequest(text=text, **fields)).entities
    assert all(text.encode()[e.start : e.end].decode() == e.text for e in entities)
    return entities


@pytest.mark.parametrize("text", TEXTS, ids=["plain", "unicode", "none"])
def test_entities_match_with_offsets_in_bytes(tagger, original, text):
    found, expected = find(tagger, text), original(text)
    assert [(e.entity_group, e.start, e.end) for e in found] == [
        (e["entity_group"], len(text[: e["start"]].encode()), len(text[: e["end"]].encode()))
        for e in expected
    ]
    assert [e.score for e in found] == pytest.approx([e["score"] for e in expected], abs=1e-3)


def test_the_threshold_drops_what_scores_below_it(tagger):
    everything = find(tagger, TEXTS[1])
    scores = sorted(entity.score for entity in everything)
    threshold = (scores[0] + scores[1]) / 2
    kept = find(tagger, TEXTS[1], threshold=threshold)
    assert [e.start for e in kept] == [e.start for e in everything if e.score != scores[0]]


def test_a_text_of_many_windows_has_every_entity_whole_and_once(tagger):
    # Sentences of changing length move the names across the windows' borders.
    text = "".join(
        f"Then George Washington flew to New York City for a {'very ' * (n % 5)}nice café. "
        for n in range(24)
    )
    expected = re.finditer(b"(?P<PER>George Washington)|(?P<LOC>New York City)", text.encode())
    assert [(e.entity_group, e.start, e.end) for e in find(tagger, text)] == [
        (match.lastgroup, *match.span()) for match in expected
    ]


@pytest.mark.parametrize("text", ["", " \n"])
def test_no_text_has_no_entities(tagger, text):
    assert not find(tagger, text)


def test_bad_input_is_refused(tagger):
    with refused(Code.INVALID_ARGUMENT, "threshold"):
        find(tagger, TEXTS[0], threshold=float("nan"))
    with refused(Code.INVALID_ARGUMENT, "max_text_chars"):
        find(tagger, "a" * 4_000_001)
