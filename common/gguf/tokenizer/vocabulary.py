"""A header's `tokenizer.*` keys, with their types checked and llama.cpp's defaults filled in."""

from collections.abc import Mapping
from enum import IntEnum
from typing import Any, Literal, TypeVar, get_args

import msgspec
from msgspec import Struct, field

from ...errors import LoadError, NotServed
from ..header import Header, Strings
from .pre_tokenizers import PRE_TOKENIZERS

T = TypeVar("T")

PREFIX = "tokenizer.ggml."
Model = Literal["gpt2", "gemma4", "llama", "bert", "t5"]
"""Byte-level BPE, BPE over characters, SentencePiece's BPE, WordPiece and Unigram."""
DEFAULTS: dict[Model, dict[str, Any]] = {
    "gpt2": {},
    "gemma4": {},
    "llama": {"unknown_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
    | {"add_bos_token": True, "add_space_prefix": True},
    "bert": {"padding_token_id": 0, "unknown_token_id": 100}
    | {"bos_token_id": 101, "seperator_token_id": 102},
    "t5": {"padding_token_id": 0, "eos_token_id": 1, "unknown_token_id": 2, "add_eos_token": True},
}

# Converters often miss these, so llama.cpp goes by their spelling: each is a control token, and
# the first list ends a reply.
END_TOKENS = (
    *("<|eot_id|>", "<|eom_id|>", "<|eot|>", "<|im_end|>", "<|end|>", "<|return|>", "<|call|>"),
    *("<|flush|>", "<|calls|>", "<end_of_turn>", "<end_of_utterance>", "<turn|>", "<eos>", "</s>"),
    *("<|endoftext|>", "<|end_of_text|>", "<｜end▁of▁sentence｜>", "<|tool_response>"),
    *("<EOT>", "[EOT]", "[EOS]", "[e~["),
)
INFILL_TOKENS = (
    *(
        form.format(part)
        for form in ("<|fim_{}|>", "<fim_{}>", "<fim-{}>")
        for part in ("prefix", "suffix", "middle", "pad")
    ),
    *("▁<PRE>", "▁<SUF>", "▁<MID>", "▁<EOT>", "<｜fim▁begin｜>", "<｜fim▁hole｜>", "<｜fim▁end｜>"),
    *("<|repo_name|>", "<reponame>", "<|file_sep|>"),
)
# Where the first token exists, the second is no end: gpt-oss and Solar close their reasoning with
# it, and to Gemma 4 it is HTML.
NO_END_BESIDE = {"<|return|>": "<|end|>", "<|flush|>": "<|end|>", "<|tool_response>": "</s>"}


class TokenType(IntEnum):
    NORMAL = 1
    UNKNOWN = 2
    CONTROL = 3
    USER_DEFINED = 4
    UNUSED = 5
    BYTE = 6


class TokenizerSettings(Struct, frozen=True, kw_only=True):
    """The keys that hold one value, by their names in the header."""

    model: Model
    pre: str = ""
    bos_token_id: int | None = None
    eos_token_id: int | None = None
    unknown_token_id: int | None = None
    padding_token_id: int | None = None
    separator_token_id: int | None = field(default=None, name="seperator_token_id")
    add_bos_token: bool = False
    add_eos_token: bool = False
    add_space_prefix: bool = False
    remove_extra_whitespaces: bool = False
    token_type_count: int = 1
    lowercase: bool = field(default=True, name="normalizer.lowercase")
    strip_accents: bool | None = field(default=None, name="normalizer.strip_accents")
    nfc: bool = field(default=False, name="normalizer.nfc")


class Vocabulary(Struct, frozen=True, kw_only=True):
    tokens: list[str]
    token_type: list[int] = []
    scores: list[float] = []
    merges: list[str] = []
    precompiled_charsmap: list[int] = []


def read_settings(header: Header) -> TokenizerSettings:
    """Raises `NotServed` for a tokenizer that is not known. It reads no token, so it is quick."""
    keys = _keys(header.metadata)
    model: Any = keys.get("model")
    if model not in get_args(Model):
        raise NotServed(f"Enginebay does not know the GGUF tokenizer {model!r}")
    defaults = DEFAULTS[model]
    if model == "gemma4" or keys.get("pre") == "gemma4":
        keys |= {"pre": "gemma4", "add_bos_token": True}  # Early files wrongly say no.
    if model in ("gpt2", "gemma4"):
        if (row := PRE_TOKENIZERS.get(str(name := keys.get("pre", "default")))) is None:
            raise NotServed(f"Enginebay does not know the GGUF pre-tokenizer {name!r}")
        if (scheme := keys.get("metaspace.prepend_scheme", "never")) != "never":
            raise NotServed(f"Enginebay does not know the GGUF prepend scheme {scheme!r}")
        defaults = {"add_bos_token": row.adds_bos}
    return _convert(defaults | keys, TokenizerSettings, header)


def read_vocabulary(header: Header) -> Vocabulary:
    """With a type and a score for each token, and without the padding at the end."""
    keys = {k: list(v) if isinstance(v, Strings) else v for k, v in _keys(header.metadata).items()}
    found = _convert(keys, Vocabulary, header)
    tokens = [token or f"[EMPTY_{id}]" for id, token in enumerate(found.tokens)]
    types = found.token_type or [TokenType.NORMAL] * len(tokens)
    scores = found.scores or [0.0] * len(tokens)
    if min(len(types), len(scores)) < len(tokens):
        raise damaged(header, "it has fewer types or scores than tokens")
    if len(set(tokens)) < len(tokens):
        raise damaged(header, "a token occurs twice")
    size = len(tokens)
    while size and types[size - 1] == TokenType.UNUSED:
        size -= 1
    return msgspec.structs.replace(
        found, tokens=tokens[:size], token_type=types[:size], scores=scores[:size]
    )


def end_tokens(ids: Mapping[str, int]) -> list[str]:
    others = {token for sign, token in NO_END_BESIDE.items() if sign in ids}
    return [token for token in END_TOKENS if token in ids and token not in others]


def chat_templates(header: Header) -> dict[str, str]:
    keys = {"default": "tokenizer.chat_template", "tool_use": "tokenizer.chat_template.tool_use"}
    found = {name: header.metadata[key] for name, key in keys.items() if header.metadata.get(key)}
    return _convert(found, dict[str, str], header)


def damaged(header: Header, reason: object) -> LoadError:
    return LoadError(f"the tokenizer in {header.path} is damaged: {reason}; download it again")


def _keys(metadata: Mapping[str, Any]) -> dict[str, Any]:
    return {k.removeprefix(PREFIX): v for k, v in metadata.items() if k.startswith(PREFIX)}


def _convert(keys: dict[str, Any], kind: type[T], header: Header) -> T:
    try:
        return msgspec.convert(keys, kind)
    except msgspec.ValidationError as error:
        raise damaged(header, error) from None
