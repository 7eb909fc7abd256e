"""Loads the tokenizer that a GGUF file holds, with neither transformers nor any other file."""

from pathlib import Path
from typing import Any

import tokenizers

from ..cache import cache_key
from ..gguf.header import read_header
from ..gguf.tokenizer import backend as builder
from ..gguf.tokenizer.vocabulary import (
    TokenType,
    chat_templates,
    damaged,
    end_tokens,
    read_settings,
    read_vocabulary,
)
from .tokenizer_info import TokenizerInfo


def entry_key(path: str) -> str:
    code = [Path(__file__), *Path(builder.__file__).parent.glob("*.py")]
    return cache_key("gguf-tokenizer", [Path(path), *code])


def load_gguf(path: str) -> tuple[TokenizerInfo, tokenizers.Tokenizer]:
    header = read_header(path)
    settings = read_settings(header)
    vocabulary = read_vocabulary(header)
    named = {
        "bos_token": settings.bos_token_id,
        "eos_token": settings.eos_token_id,
        "unk_token": settings.unknown_token_id,
        "pad_token": settings.padding_token_id,
    }
    named = {name: id for name, id in named.items() if id is not None}
    try:
        backend = builder.build_backend(header, settings, vocabulary)
        special_tokens = {name: vocabulary.tokens[id] for name, id in named.items()}
        backend.encode("a é 你 🙂")  # A normalizer's damaged table shows only when it is used.
    except KeyboardInterrupt:
        raise
    except BaseException as error:  # A panic in Rust is no `Exception`.
        raise damaged(header, error) from error
    added: dict[int, Any] = backend.get_added_tokens_decoder()
    ids = {token.content: id for id, token in added.items()}
    # Qwen's vocabulary has an ordinary </s>, at which a reply about HTML must not end.
    ends = [ids[t] for t in end_tokens(ids) if vocabulary.token_type[ids[t]] != TokenType.NORMAL]
    info = TokenizerInfo(
        vocab_size=len(vocabulary.tokens),
        longest_token=max(map(len, vocabulary.tokens)),
        added_tokens=ids,
        control_tokens=frozenset(token.content for token in added.values() if token.special),
        special_tokens=special_tokens,
        bos_id=settings.bos_token_id,
        eos_id=settings.eos_token_id,
        other_end_ids=tuple(ends),
        framing_ids=frozenset(added.keys() & named.values()),
        chat_template=chat_templates(header) or None,
        has_response_template=False,
        has_segment_ids=settings.token_type_count > 1,
    )
    return info, backend


def as_transformers(info: TokenizerInfo, backend: tokenizers.Tokenizer) -> Any:
    from transformers import PreTrainedTokenizerFast

    return PreTrainedTokenizerFast(tokenizer_object=backend, **info.special_tokens)
