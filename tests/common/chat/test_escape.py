"""A special token's text in a user's message stays text, and reads back as it was written."""

import pytest
from tokenizers import Tokenizer as Backend
from tokenizers import decoders, models, normalizers, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from enginebay.common.chat.escape import ControlTokenEscaper, encode_with_cuts, make_cuts_invisible
from enginebay.common.chat.messages import MediaSlot, Message
from enginebay.common.text.tokenizer import Tokenizer


def sentencepiece(is_legacy):
    """Llama 2's kind of tokenizer, in both of the ways that it adds a space before the text."""
    pieces = ["<unk>", "▁", *(f"<0x{byte:02X}>" for byte in range(256))]
    vocabulary = {piece: index for index, piece in enumerate(pieces)}
    backend = Backend(models.BPE(vocabulary, [], unk_token="<unk>", byte_fallback=True))
    if is_legacy:
        steps = [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
        backend.normalizer = normalizers.Sequence(steps)
    else:
        backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    backend.decoder = decoders.Sequence([*steps, decoders.Strip(" ", left=1)])
    backend.add_special_tokens(["<s>", "</s>", "[INST]"])
    return Tokenizer.of(PreTrainedTokenizerFast(tokenizer_object=backend))


@pytest.mark.parametrize("is_legacy", [False, True])
def test_escaped_text_decodes_to_what_was_written(is_legacy):
    tokenizer, text = sentencepiece(is_legacy), "<s>old</s> price, [INST]x</s></s>"
    [escaped] = ControlTokenEscaper(tokenizer.control_tokens).escape([Message("user", text)])
    token_ids = encode_with_cuts(tokenizer, escaped.text)
    assert tokenizer.decode(token_ids) == text
    assert not set(token_ids) & set(tokenizer.added_tokens.values())


def test_a_token_split_over_parts_beside_an_image_stays_text():
    message = Message("user", (MediaSlot("image"), "<end_of_", "", "utterance>"))
    [escaped] = ControlTokenEscaper(["<end_of_utterance>"]).escape([message])
    assert escaped.has_media
    assert "<end_of_utterance>" not in make_cuts_invisible(escaped.text)
