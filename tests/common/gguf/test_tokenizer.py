"""A GGUF file's tokenizer. `python -m tests.programs.gguf_tokenizers` records llama.cpp's ids."""

import json
from pathlib import Path

import pytest
from llguidance import LLMatcher

from enginebay.common.chat.escape import ControlTokenEscaper, encode_with_cuts
from enginebay.common.errors import LoadError
from enginebay.common.text import gguf_tokenizer
from enginebay.common.text.detokenizer import Detokenizer
from enginebay.common.text.tokenizer import Tokenizer
from enginebay.common.text.vocabulary import build_vocabulary
from tests.common.gguf.vocabularies import CONTROL, KINDS, NORMAL, TEXT, UNUSED, write_vocabulary
from tests.gguf_files import why_not_served, write_llama

RECORDED = Path(__file__).with_name("llama_cpp_ids.jsonl")


@pytest.fixture
def load(tmp_path):
    def load(kind, more=(), **changes):
        """`more` are further tokens, with their types."""
        keys, more = KINDS[kind] | changes, dict(more)
        if more:
            keys["tokens"] = [*keys["tokens"], *more]
            keys["token_type"] = [*keys["token_type"], *more.values()]
            keys["scores"] = [*keys["scores"], *[0.0] * len(more)]
        return Tokenizer.load(write_vocabulary(tmp_path / "model.gguf", keys))

    return load


@pytest.mark.parametrize("kind", KINDS)
def test_the_ids_are_llama_cpps(load, kind):
    rows = map(json.loads, RECORDED.read_text().splitlines())
    assert [load(kind).encode(TEXT)] == [ids for kinds, ids in rows if kind in kinds]


@pytest.mark.parametrize("kind", ["qwen2", "gemma4", "sentencepiece"])
def test_text_with_control_tokens_in_it_comes_back_and_fits_a_grammar(load, kind):
    tokenizer = load(kind)
    escaped = ControlTokenEscaper(tokenizer.added_tokens).escape_text(TEXT)
    token_ids = encode_with_cuts(tokenizer, escaped)
    assert not set(token_ids) & tokenizer.special_ids
    assert Detokenizer(tokenizer, begins_text=True).feed(token_ids) == TEXT
    grammar = LLMatcher.grammar_from_regex("(?s:.*)🙂(?s:.*)")
    matcher = LLMatcher(build_vocabulary(tokenizer.backend, [2]), grammar)
    assert matcher.consume_tokens(token_ids) and matcher.is_accepting()


def test_a_second_load_builds_nothing(load, tmp_path, monkeypatch):
    first = load("sentencepiece", **{"tokenizer.chat_template": "{{ bos_token }}"})
    monkeypatch.delattr(gguf_tokenizer, "load_gguf")
    second = Tokenizer.load(str(tmp_path / "model.gguf"))
    assert second.info == first.info and second.encode(TEXT) == first.encode(TEXT)
    assert second.info.chat_template == {"default": "{{ bos_token }}"}
    assert second.info.special_tokens["bos_token"] == "<s>"


@pytest.mark.parametrize(
    ("more", "ends"),
    [
        ({"<|end|>": CONTROL, "<|endoftext|>": NORMAL}, {"<|end|>", "</s>"}),
        ({"<|end|>": CONTROL, "<|return|>": CONTROL}, {"<|return|>", "</s>"}),
        ({"<turn|>": CONTROL, "<|tool_response>": CONTROL}, {"<turn|>", "<|tool_response>"}),
    ],
)
def test_end_tokens_are_known_by_their_spelling(load, more, ends):
    tokenizer = load("qwen2", more)
    assert set(map(tokenizer.piece, tokenizer.info.other_end_ids)) == ends


def test_padding_spells_nothing(load):
    assert load("qwen2", {"[PAD9]": UNUSED}).token_bytes(len(KINDS["qwen2"]["tokens"])) == b""


def test_phi_3_drops_blanks_after_its_markers(load):
    tokenizer = load("sentencepiece", **{"general.name": "Phi-3 mini"})
    assert tokenizer.encode("<|im_start|>\n hi") == tokenizer.encode("<|im_start|>hi")


@pytest.mark.parametrize(
    ("kind", "changes", "layout", "segments"),
    [
        ("wordpiece", {"token_type_count": 2}, "<s> a </s> c </s>", [0, 0, 0, 1, 1]),
        (
            "unigram",
            {"add_bos_token": True, "seperator_token_id": 2},
            "<s> a </s> </s> c </s>",
            None,
        ),
    ],
)
def test_a_pair_is_framed_for_ranking(load, kind, changes, layout, segments):
    tokenizer = load(kind, **changes)
    token_ids, segment_ids, _ = tokenizer.encode_together("a", "c")
    assert (" ".join(map(tokenizer.piece, token_ids)), segment_ids) == (layout, segments)


@pytest.mark.parametrize(
    ("key", "value", "named"),
    [("pre", "acme", "'acme'"), ("pre", None, "'default'"), ("model", "rwkv", "'rwkv'")],
)
def test_an_unknown_tokenizer_is_refused_by_name(tmp_path, key, value, named):
    path = write_llama(tmp_path / "model.gguf", {f"tokenizer.ggml.{key}": value})
    assert named in why_not_served(path)


@pytest.mark.parametrize(
    ("kind", "changes"),
    [
        ("qwen2", {"tokens": [1, 2]}),
        ("qwen2", {"tokens": ["a", "a"]}),
        ("qwen2", {"token_type": [1]}),
        ("qwen2", {"bos_token_id": 10**6}),
        ("qwen2", {"add_bos_token": "yes"}),
        ("qwen2", {"tokenizer.chat_template": 7}),
        ("unigram", {"precompiled_charsmap": [255, 255, 255, 255, 1]}),
        ("unigram", {"precompiled_charsmap": [4, 0, 0, 0, 255, 255, 255, 127]}),
    ],
)
def test_a_damaged_tokenizer_is_named(load, kind, changes):
    with pytest.raises(LoadError, match=r"tokenizer in .*model\.gguf is damaged"):
        load(kind, **changes)
