"""Loads a checkpoint's tokenizer through transformers, and caches what that made of it.

Importing transformers takes longer than all the rest of a load. tokenizer.json alone will not do,
since transformers may rebuild or correct it, so the cache holds the result of a first load.
"""

import sys
from pathlib import Path
from typing import Any, Self, cast

import msgspec
import tokenizers
from msgspec import Struct

from ..cache import cache_key, read_entry, write_entry
from ..config.checkpoint import read_object
from ..errors import LoadError

MIN_VOCABULARY = 4
TEXT_METHODS = ("__call__", "encode", "_encode_plus", "decode", "_decode")


class Facts(Struct, frozen=True, kw_only=True):
    """What the core needs to know of a tokenizer, besides how it encodes and decodes."""

    vocab_size: int
    longest_token: int
    added_tokens: dict[str, int]
    control_tokens: frozenset[str]
    special_tokens: dict[str, Any]
    """By the names that chat templates use, such as `bos_token`."""
    bos_id: int | None
    eos_id: int | None
    framing_ids: frozenset[int]
    chat_template: str | dict[str, str] | None
    has_response_template: bool

    @classmethod
    def of(cls, hf: Any) -> Self:
        vocabulary: dict[str, int] = hf.get_vocab()
        added: dict[int, Any] = hf.added_tokens_decoder
        framing = {hf.bos_token_id, hf.eos_token_id, hf.pad_token_id, hf.unk_token_id}
        return cls(
            vocab_size=max(vocabulary.values()) + 1,
            longest_token=max(map(len, vocabulary)),
            added_tokens={token.content: id for id, token in added.items()},
            control_tokens=frozenset(token.content for token in added.values() if token.special),
            special_tokens=hf.special_tokens_map,
            bos_id=hf.bos_token_id,
            eos_id=hf.eos_token_id,
            framing_ids=frozenset(framing & added.keys()),
            chat_template=hf.chat_template,
            has_response_template=bool(getattr(hf, "response_template", None)),
        )


def load_pretrained(path: str, trust_remote_code: bool) -> Any:
    """transformers' tokenizer for the files in `path`."""
    from transformers import AutoTokenizer

    if trust_remote_code and not sys.modules.get("torch", True):
        del sys.modules["torch"]  # A server hides torch, but a checkpoint's code may need it.
    # Some engines install mistral-common, whose tokenizer would otherwise take over.
    options = {"trust_remote_code": trust_remote_code, "mistral_format": False}
    if _is_mistrals(Path(path)):
        options["fix_mistral_regex"] = True
    try:
        hf: Any = cast(Any, AutoTokenizer).from_pretrained(path, **options)
    except Exception as error:  # Its loaders raise every kind of exception.
        raise LoadError(f"the tokenizer in {path} cannot be loaded: {error}") from error
    # Without its files, transformers builds a tokenizer that has only special tokens.
    if len(hf.get_vocab().keys() - hf.get_added_vocab().keys()) < MIN_VOCABULARY:
        raise LoadError(
            f"{path} lacks its tokenizer's files, such as tokenizer.json, tokenizer.model or "
            "vocab.txt; copy them there, or name their folder with the option tokenizer:"
        )
    return hf


def plain_backend(hf: Any) -> tokenizers.Tokenizer | None:
    """The `tokenizers.Tokenizer` inside, if transformers' class adds nothing to what it does."""
    from transformers import PreTrainedTokenizerFast

    kind: Any = type(hf)  # pyright: ignore[reportUnknownVariableType]
    base: Any = PreTrainedTokenizerFast
    if any(getattr(kind, name, None) is not getattr(base, name, None) for name in TEXT_METHODS):
        return None
    return None if hf.split_special_tokens else hf.backend_tokenizer


def entry_key(path: str, trust_remote_code: bool) -> str:
    files = [*Path(path).glob("*"), *Path(path).glob("additional_chat_templates/*"), Path(__file__)]
    return cache_key("tokenizer", files, trust_remote_code)


def read_saved(key: str) -> tuple[Facts, tokenizers.Tokenizer] | None:
    try:
        facts, text = msgspec.msgpack.decode(read_entry(key) or b"", type=tuple[Facts, bytes])
        return facts, tokenizers.Tokenizer.from_buffer(text)
    except (msgspec.DecodeError, ValueError):
        return None


def save(key: str, facts: Facts, backend: tokenizers.Tokenizer) -> None:
    write_entry(key, msgspec.msgpack.encode((facts, backend.to_str().encode())))


def _is_mistrals(folder: Path) -> bool:
    """Mistral published its Tekken tokenizers with a wrong pattern, which transformers can mend.

    transformers goes by the model's type, which fine-tunes with other tokenizers have too.
    """
    added: dict[str, Any] = (
        read_object(folder / "tokenizer_config.json").get("added_tokens_decoder") or {}
    )
    return (folder / "tekken.json").is_file() or "'[INST]'" in repr(added)
