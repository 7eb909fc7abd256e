import pytest
import tokenizers
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers import PreTrainedTokenizerFast

from enginebay.common.errors import InvalidRequest
from enginebay.common.text.detokenizer import Detokenizer
from enginebay.common.text.stop import StopMatcher
from enginebay.common.text.tokenizer import Tokenizer
from tests.checkpoints import SMOLLM, fetch

quick = settings(derandomize=True, max_examples=150, deadline=None)


@pytest.fixture(scope="module")
def byte_level():
    return Tokenizer.load(fetch(SMOLLM, weights=False))


@pytest.fixture(scope="module")
def sentencepiece():
    """Llama 2's kind: ▁ for a space, byte fallback, and a BOS that encoding adds."""
    pieces = ["<s>", "▁", "a", "b", "▁a", *(f"<0x{byte:02X}>" for byte in range(256))]
    vocabulary = {piece: id for id, piece in enumerate(pieces)}
    backend = tokenizers.Tokenizer(
        tokenizers.models.BPE(vocabulary, [("▁", "a")], byte_fallback=True)
    )
    backend.normalizer = tokenizers.normalizers.Replace(" ", "▁")
    decoders = tokenizers.decoders
    backend.decoder = decoders.Sequence(
        [
            decoders.Replace("▁", " "),
            decoders.ByteFallback(),
            decoders.Fuse(),
            decoders.Strip(" ", 1),
        ]
    )
    backend.post_processor = tokenizers.processors.TemplateProcessing("<s> $A", None, [("<s>", 0)])
    return Tokenizer.of(PreTrainedTokenizerFast(tokenizer_object=backend, bos_token="<s>"))


@quick
@given(st.text("ab \n.é東😀\ufffd"))
def test_text_comes_back_token_by_token(byte_level, sentencepiece, text):
    for tokenizer in (byte_level, sentencepiece):
        detokenizer = Detokenizer(tokenizer)
        pieces = [detokenizer.feed([id]) for id in tokenizer.encode(text, add_special_tokens=False)]
        assert "".join(pieces) == text
        assert detokenizer.finish() == ""


@quick
@given(st.lists(st.integers(0, 400)))
def test_any_ids_decode_as_the_tokenizer_decodes_them(byte_level, token_ids):
    detokenizer = Detokenizer(byte_level)
    text = "".join(detokenizer.feed([id]) for id in token_ids) + detokenizer.finish()
    assert text == byte_level.decode(token_ids)


def test_an_id_in_the_models_padding_is_no_text(byte_level):
    assert byte_level.token_bytes(byte_level.vocab_size + 3) == b""


def test_bos_is_not_doubled(sentencepiece):
    assert sentencepiece.encode("<s>ab") == sentencepiece.encode("ab") == [0, 2, 3]


def test_a_huge_prompt_is_refused_without_reading_it_all(byte_level, monkeypatch):
    seen, encode = [], byte_level.encode
    monkeypatch.setattr(byte_level, "encode", lambda text: seen.append(len(text)) or encode(text))
    with pytest.raises(InvalidRequest, match="over 200000 tokens"):
        byte_level.check_fits("a " * 4_000_000, 200_000)
    assert sum(seen) < 600_000
    byte_level.check_fits("a " * 199_000, 200_000)


@quick
@given(st.text("abc"), st.lists(st.text("abc", min_size=1, max_size=4), min_size=1, max_size=3))
def test_a_stop_string_cuts_where_it_first_completes(text, stops):
    matcher, passed = StopMatcher(stops), ""
    for end, character in enumerate(text, 1):
        passed += matcher.feed(character)
        starts = [end - len(stop) for stop in stops if text[:end].endswith(stop)]
        if starts:
            assert (passed, matcher.match) == (text[: min(starts)], text[min(starts) : end])
            return
        assert any(stop.startswith(text[len(passed) : end]) for stop in stops)
    assert (passed + matcher.finish(), matcher.match) == (text, None)
