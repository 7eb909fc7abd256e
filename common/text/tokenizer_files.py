"""Loads a checkpoint's tokenizer through transformers, and caches what that made of it.

Importing transformers takes longer than all the rest of a load. tokenizer.json alone will not do,
since other files add tokens to it or stand in its place, so the cache holds a first load's result.
"""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, cast

import msgspec
import tokenizers
from tokenizers import normalizers, pre_tokenizers

from ..cache import cache_key, read_entry, write_entry
from ..config.json_files import read_object
from ..errors import LoadError
from .tokenizer_info import TokenizerInfo

MIN_VOCABULARY = 4
TEXT_METHODS = ("__call__", "encode", "_encode_plus", "decode", "_decode")
STAGES = ("normalizer", "pre_tokenizer", "model", "decoder")
# Every release of transformers lets these keys of tokenizer_config.json overrule tokenizer.json.
OVERRIDES = {
    normalizers.BertNormalizer: {
        "do_lower_case": "lowercase",
        "strip_accents": "strip_accents",
        "tokenize_chinese_chars": "handle_chinese_chars",
    },
    pre_tokenizers.ByteLevel: {"add_prefix_space": "add_prefix_space"},
}


def load_pretrained(path: str, trust_remote_code: bool) -> Any:
    """transformers' tokenizer for the files in `path`."""
    from transformers import AutoTokenizer

    # Some engines install mistral-common, whose tokenizer would otherwise take over.
    options = {"trust_remote_code": trust_remote_code, "mistral_format": False}
    if _is_mistrals(Path(path)):
        options["fix_mistral_regex"] = True
    load = partial(cast(Any, AutoTokenizer).from_pretrained, path, **options)
    try:
        hf = _as_its_file_says(load, Path(path))
    except Exception as error:  # Its loaders raise every kind of exception.
        raise LoadError(f"the tokenizer in {path} cannot be loaded: {error}") from error
    # Without its files, transformers builds a tokenizer that has only special tokens.
    if len(hf.get_vocab().keys() - hf.get_added_vocab().keys()) < MIN_VOCABULARY:
        raise LoadError(
            f"{path} lacks its tokenizer's files, such as tokenizer.json, tokenizer.model or "
            "vocab.txt; copy them there, or name their folder with the option tokenizer:"
        )
    return hf


def copy_stages(source: tokenizers.Tokenizer, target: Any) -> None:
    """Makes the `tokenizers.Tokenizer` `target` split and join text as `source` does."""
    for name in STAGES:
        setattr(target, name, getattr(source, name))


def _as_its_file_says(load: Callable[..., Any], folder: Path) -> Any:
    """transformers 5 takes only the vocabulary from tokenizer.json, and the rest from a class.

    The class describes the model that it is named after. The file describes this one.
    """
    hf, file = load(), folder / "tokenizer.json"
    is_rebuilt = hf.__class__.__module__.startswith("transformers.models.") and hf.is_fast
    if not (is_rebuilt and file.is_file()):
        return hf
    stated = tokenizers.Tokenizer.from_file(str(file))
    added = {token.content: id for id, token in stated.get_added_tokens_decoder().items()}
    if not added.items() <= hf.get_added_vocab().items():  # tokenizer_config.json lists fewer.
        hf = load(tokenizer_object=stated)
    backend = hf.backend_tokenizer
    # A file cannot hold a pre-tokenizer that is written in Python, as RoFormer's is.
    is_custom = type(backend.pre_tokenizer) is pre_tokenizers.PreTokenizer
    if is_custom or getattr(backend, "fix_mistral_regex", False):
        stated.pre_tokenizer = backend.pre_tokenizer
    settings = read_object(folder / "tokenizer_config.json")
    stages: list[Any] = [stated.normalizer, stated.pre_tokenizer]
    for stage in stages:
        for key, attribute in OVERRIDES.get(stage.__class__, {}).items():
            if settings.get(key) is not None:
                setattr(stage, attribute, settings[key])
    copy_stages(stated, backend)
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


def read_saved(key: str) -> tuple[TokenizerInfo, tokenizers.Tokenizer] | None:
    try:
        info, text = msgspec.msgpack.decode(
            read_entry(key) or b"", type=tuple[TokenizerInfo, bytes]
        )
        return info, tokenizers.Tokenizer.from_buffer(text)
    except (msgspec.DecodeError, ValueError):
        return None


def save(key: str, info: TokenizerInfo, backend: tokenizers.Tokenizer) -> None:
    write_entry(key, msgspec.msgpack.encode((info, backend.to_str().encode())))


def _is_mistrals(folder: Path) -> bool:
    """Mistral published its Tekken tokenizers with a wrong pattern, which transformers can mend.

    transformers goes by the model's type, which fine-tunes with other tokenizers have too.
    """
    added: dict[str, Any] = (
        read_object(folder / "tokenizer_config.json").get("added_tokens_decoder") or {}
    )
    return (folder / "tekken.json").is_file() or "'[INST]'" in repr(added)
