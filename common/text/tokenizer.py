"""The checkpoint's tokenizer, safe to share between threads and bounded on huge inputs."""

import re
import threading
from collections.abc import Callable, Collection, Sequence
from functools import cache, cached_property, partial
from typing import Any, Self

import tokenizers
from tokenizers.models import BPE

from ..config.schema import ModelConfig
from ..engine.context import prompt_too_long
from ..errors import InvalidRequest
from ..gguf.header import is_gguf
from . import gguf_tokenizer
from . import tokenizer_files as files
from .tokenizer_info import TokenizerInfo
from .vocabulary import SPACE_PIECE, backend_of
from .windows import WINDOW_CHARS, Span, encode_in_windows

SLICE_CHARS = 1 << 17
TOKENS_LOST_AT_A_CUT = 8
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
    def __init__(
        self, info: TokenizerInfo, backend: tokenizers.Tokenizer | None, load_hf: Callable[[], Any]
    ) -> None:
        """Without a `backend`, all the work is done by the tokenizer that `load_hf` returns."""
        self.info = info
        self.vocab_size = info.vocab_size
        self.added_tokens = info.added_tokens
        self.control_tokens = info.control_tokens
        self.framing_ids = info.framing_ids
        self.special_ids = frozenset(info.added_tokens[token] for token in info.control_tokens)
        self._backend = backend
        if backend and isinstance(model := backend.model, BPE):
            # Each thread's cache of words would outlive the tokenizer, by 4 MB at every reload.
            model._resize_cache(0)  # pyright: ignore[reportPrivateUsage]
        self._load_hf = cache(load_hf)
        self._loading = threading.Lock()
        self._anchor = self._encode("a", False)
        self._anchor_length = len(self.decode(self._anchor))
        self._token_bytes: dict[int, bytes] = {}

    @classmethod
    def of(cls, hf: Any) -> Self:
        """Wraps one of transformers' tokenizers."""
        hf.encode("a")  # This clears any padding or truncation that the checkpoint had stored.
        return cls(TokenizerInfo.of(hf), files.plain_backend(hf), lambda: hf)

    @classmethod
    def load(cls, path: str, *, trust_remote_code: bool = False) -> Self:
        """`path` is a checkpoint's folder, or a GGUF file."""
        if is_gguf(path):
            return cls._load_gguf(path)
        key = files.entry_key(path, trust_remote_code)
        if saved := files.read_saved(key):
            return cls(*saved, lambda: cls.of(files.load_pretrained(path, trust_remote_code)).hf)
        tokenizer = cls.of(files.load_pretrained(path, trust_remote_code))
        if tokenizer._backend:
            files.save(key, tokenizer.info, tokenizer._backend)
        return tokenizer

    @classmethod
    def _load_gguf(cls, path: str) -> Self:
        key = gguf_tokenizer.entry_key(path)
        if not (parts := files.read_saved(key)):
            files.save(key, *(parts := gguf_tokenizer.load_gguf(path)))
        return cls(*parts, partial(gguf_tokenizer.as_transformers, *parts))

    @classmethod
    def for_model(cls, config: ModelConfig) -> Self:
        return cls.load(config.tokenizer_path, trust_remote_code=config.settings.trust_remote_code)

    @property
    def hf(self) -> Any:
        """transformers' tokenizer. The first use may take a second, to import transformers.

        Never ask it to pad or truncate: that changes its state under other threads.
        """
        with self._loading:  # transformers cannot be imported by two threads at once.
            return self._load_hf()

    @property
    def backend(self) -> tokenizers.Tokenizer:
        """For grammars. Raises `Unsupported` if the tokenizer is written in Python."""
        return self._backend or backend_of(self.hf)

    @property
    def gives_spans(self) -> bool:
        return self._backend is not None or self.hf.is_fast

    def align(self, processor: Any) -> None:
        """Makes a media processor, which loads its own tokenizer, split text as this one does."""
        theirs = getattr(getattr(processor, "tokenizer", None), "backend_tokenizer", None)
        if theirs and (self._backend or self.hf.is_fast):
            files.copy_stages(self.backend, theirs)

    def encode(self, text: str, *, add_special_tokens: bool = True) -> list[int]:
        """Special tokens in `text` are recognised, and a BOS that it has is not added again."""
        if len(text) > WINDOW_CHARS and self.gives_spans:
            token_ids = self._encode_long(text, add_special_tokens)
        else:
            token_ids = self._encode(text, add_special_tokens)
        bos = self.info.bos_id
        return token_ids[1:] if add_special_tokens and token_ids[:2] == [bos, bos] else token_ids

    def encode_with_spans(self, text: str) -> tuple[list[int], list[Span]]:
        (found,) = self.backend.encode_batch([text], add_special_tokens=False)
        return found.ids, found.offsets

    def encode_together(
        self, text: str, pair: str | None = None
    ) -> tuple[list[int], list[int] | None, list[int]]:
        """The ids of a text or a pair, their segment ids, and a mask of the tokens added."""
        if self._backend is None:
            found = self.hf(text, pair, return_special_tokens_mask=True)
            return found["input_ids"], found.get("token_type_ids"), found["special_tokens_mask"]
        found = self._backend.encode(text, pair)
        segment_ids = found.type_ids if self.info.has_segment_ids else None
        return found.ids, segment_ids, found.special_tokens_mask

    def _encode(self, text: str, add_special_tokens: bool) -> list[int]:
        if self._backend is None:
            return self.hf.encode(text, add_special_tokens=add_special_tokens, verbose=False)
        # The batch form releases the GIL.
        return self._backend.encode_batch_fast([text], add_special_tokens=add_special_tokens)[0].ids

    def _encode_long(self, text: str, add_special_tokens: bool) -> list[int]:
        token_ids, tail = self._frame() if add_special_tokens else ([], [])
        for piece, _ in encode_in_windows(self.encode_with_spans, text):
            token_ids += piece
        return token_ids + tail

    def framed(self, token_ids: list[int]) -> list[int]:
        """The ids between the special tokens that `encode` adds, unless they have those already."""
        head, tail = self._frame()
        head = [] if token_ids[: len(head)] == head else head
        tail = [] if token_ids[-len(tail) :] == tail else tail
        return head + token_ids + tail

    def _frame(self) -> tuple[list[int], list[int]]:
        """The special tokens that go before and after a text."""
        framed = self._encode("a", True)
        position = framed.index(self._anchor[0])
        return framed[:position], framed[position + len(self._anchor) :]

    @cached_property
    def adds_leading_space(self) -> bool:
        """SentencePiece begins every text with a space, which decoding takes away again."""
        spelling = b"".join(map(self.token_bytes, self._anchor))
        return spelling == b" " + self.decode(self._anchor).encode()

    def decode(self, token_ids: Sequence[int]) -> str:
        if self._backend is None:
            return self.hf.decode(list(token_ids), clean_up_tokenization_spaces=False)
        return self._backend.decode(list(token_ids), skip_special_tokens=False)

    def piece(self, token_id: int) -> str:
        """The token as the vocabulary spells it."""
        if self._backend is None:
            return self.hf.convert_ids_to_tokens(token_id)
        return self._backend.id_to_token(token_id) or ""

    def check_fits(self, text: str, context_length: int, *, for_encoder: bool = False) -> None:
        """Refuse text far beyond the context, at a cost that the context bounds, not the text."""
        too_long = prompt_too_long(
            f"over {context_length}", context_length, for_encoder=for_encoder
        )
        if len(text) > context_length * self.info.longest_token:
            raise too_long
        count = 0
        for end in range(SLICE_CHARS, len(text), SLICE_CHARS):
            count += len(self.encode(text[end - SLICE_CHARS : end])) - TOKENS_LOST_AT_A_CUT
            if count > context_length:
                raise too_long

    def check_embedded(self, token_ids: Collection[int], num_embeddings: int) -> None:
        """Refuse a token that was added to the tokenizer and never to the model."""
        if (last := max(token_ids, default=0)) >= num_embeddings:
            raise InvalidRequest(
                f"the text has the token {self.piece(last)!r} (id {last}), which the tokenizer "
                f"knows and the model's {num_embeddings} embeddings lack; leave it out"
            )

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
        if self._backend is None and self.piece(token_id) == SPACE_PIECE:
            return b" "  # Tokenizers that are written in Python strip the end of a text.
        # Decoded alone, a SentencePiece token would lose its leading space.
        text = self.decode([*self._anchor, token_id])[self._anchor_length :]
        if "\ufffd" not in text:
            return text.encode()
        piece = self.piece(token_id)
        if match := BYTE_PIECE.fullmatch(piece):
            return bytes.fromhex(match[1])
        if all(character in BYTE_LEVEL_ALPHABET for character in piece):
            return bytes(BYTE_LEVEL_ALPHABET[character] for character in piece)
        return text.encode()
