import pytest
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from enginebay.common.errors import Unsupported
from enginebay.common.text.vocabulary import backend_of, build_vocabulary

END = 256


@pytest.fixture
def tokenizer():
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({piece: id for id, piece in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(["<end>"])
    return tokenizer


@pytest.mark.parametrize(("num_logits", "size"), [(0, 257), (256, 257), (320, 320)])
def test_masks_cover_the_tokens_and_the_logits(tokenizer, num_logits, size):
    for source in (tokenizer, tokenizer.to_str()):
        assert build_vocabulary(source, [END], num_logits).vocab_size == size


def test_stored_truncation_is_left_out_and_left_alone(tokenizer):
    tokenizer.enable_truncation(2)
    assert len(build_vocabulary(tokenizer, [END]).tokenize_str("abcde")) == 5
    assert tokenizer.truncation["max_length"] == 2


def test_a_tokenizer_that_llguidance_cannot_take_is_unsupported(tokenizer):
    tokenizer.decoder = decoders.WordPiece()
    with pytest.raises(Unsupported, match="does not support constrained decoding"):
        build_vocabulary(tokenizer, [END])
    with pytest.raises(Unsupported, match=r"tokenizer\.json"):
        backend_of(object())
