"""The checkpoint's tokenizer, safe to share between threads and bounded on huge inputs."""

import re
import sys
from collections.abc import Sequence
from typing import Any, Self, cast

from ..engine.context import prompt_too_long
from ..errors import LoadError
from .windows import WINDOW_CHARS, Span, encode_in_windows

SLICE_CHARS = 1 << 17
TOKENS_LOST_AT_A_CUT = 8
MIN_VOCABULARY = 4
BYTE_PIECE = re.compile(r"<0x([0-9A-F]{2})>")


def _byte_level_alphabet() -> dict[str, int]:
    """Byte-level BPE spells a printable byte as itself, and the others from U+0100 on."""
    printable = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
    others = [byte for byte in range(256) if byte not in printable]
    return {chr(byte): byte for byte in printable} | {
        chr(0x100 + index): byte for index, byte in enumerate(others)
    }


BYTE_LEVEL_ALPHABET = _byte_level_alphabet()


class Tokenizer:
    def __init__(self, hf: Any) -> None:
        self.hf = hf
        """Never ask it to pad or truncate: that changes its state under other threads."""
        # This first call also clears any padding or truncation that the checkpoint had stored.
        self._anchor = hf.encode("a", add_special_tokens=False)
        self._anchor_length = len(self.decode(self._anchor))
        self._token_bytes: dict[int, bytes] = {}
        vocabulary = hf.get_vocab()
        self.vocab_size: int = max(vocabulary.values()) + 1
        self._longest_token = max(map(len, vocabulary))
        added = hf.added_tokens_decoder
        self.added_tokens: dict[str, int] = {token.content: id for id, token in added.items()}
        self.control_tokens = frozenset(token.content for token in added.values() if token.special)
        self.framing_ids: frozenset[int] = frozenset(
            {hf.bos_token_id, hf.eos_token_id, hf.pad_token_id, hf.unk_token_id}
        ) & frozenset(added)

    @classmethod
    def load(cls, path: str, *, trust_remote_code: bool = False) -> Self:
        from transformers import AutoTokenizer

        if trust_remote_code and not sys.modules.get("torch", True):
            del sys.modules["torch"]  # A server hides torch, but a checkpoint's code may need it.
        try:
            # Some engines install mistral-common, whose tokenizer would then take over.
            hf: Any = cast(Any, AutoTokenizer).from_pretrained(
                path, trust_remote_code=trust_remote_code, mistral_format=False
            )
        except Exception as error:  # Its loaders raise every kind of exception.
            raise LoadError(f"the tokenizer in {path} cannot be loaded: {error}") from error
        # Without its files, transformers builds a tokenizer that has only special tokens.
        if len(hf.get_vocab().keys() - hf.get_added_vocab().keys()) < MIN_VOCABULARY:
            raise LoadError(
                f"{path} lacks its tokenizer's files, such as tokenizer.json, tokenizer.model or "
                "vocab.txt; copy them there, or name their folder with the option tokenizer:"
            )
        return cls(hf)

    def encode(self, text: str, *, add_special_tokens: bool = True) -> list[int]:
        """Special tokens in `text` are recognised, and a BOS that it has is not added again."""
        if len(text) > WINDOW_CHARS and self.hf.is_fast:
            token_ids = self._encode_long(text, add_special_tokens)
        else:
            token_ids = self.hf.encode(text, add_special_tokens=add_special_tokens, verbose=False)
        bos = self.hf.bos_token_id
        return token_ids[1:] if add_special_tokens and token_ids[:2] == [bos, bos] else token_ids

    def encode_with_spans(self, text: str) -> tuple[list[int], list[Span]]:
        found = self.hf(text, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
        return found["input_ids"], found["offset_mapping"]

    def _encode_long(self, text: str, add_special_tokens: bool) -> list[int]:
        framed: list[int] = self.hf.encode("a", add_special_tokens=add_special_tokens)
        position = framed.index(self._anchor[0])
        token_ids = framed[:position]
        for piece, _ in encode_in_windows(self.encode_with_spans, text):
            token_ids += piece
        return token_ids + framed[position + len(self._anchor) :]

    def decode(self, token_ids: Sequence[int]) -> str:
        return self.hf.decode(list(token_ids), clean_up_tokenization_spaces=False)

    def check_fits(self, text: str, context_length: int) -> None:
        """Refuse text far beyond the context, at a cost that the context bounds, not the text."""
        too_long = prompt_too_long(f"over {context_length}", context_length)
        if len(text) > context_length * self._longest_token:
            raise too_long
        count = 0
        for end in range(SLICE_CHARS, len(text), SLICE_CHARS):
            count += len(self.encode(text[end - SLICE_CHARS : end])) - TOKENS_LOST_AT_A_CUT
            if count > context_length:
                raise too_long

    def token_bytes(self, token_id: int) -> bytes:
        """What the token adds to a text, which can be part of a character."""
        spelling = self._token_bytes.get(token_id)
        if spelling is None:
            spelling = self._token_bytes[token_id] = self._spell(token_id)
        return spelling

    def token_text(self, token_id: int) -> str:
        return self.token_bytes(token_id).decode(errors="replace")

    def _spell(self, token_id: int) -> bytes:
        if token_id >= self.vocab_size:  # Models pad their vocabulary beyond the tokenizer's.
            return b""
        # Decoded alone, a SentencePiece token would lose its leading space.
        text = self.decode([*self._anchor, token_id])[self._anchor_length :]
        if "\ufffd" not in text:
            return text.encode()
        piece = self.hf.convert_ids_to_tokens(token_id)
        if match := BYTE_PIECE.fullmatch(piece):
            return bytes.fromhex(match[1])
        if all(character in BYTE_LEVEL_ALPHABET for character in piece):
            return bytes(BYTE_LEVEL_ALPHABET[character] for character in piece)
        return text.encode()
