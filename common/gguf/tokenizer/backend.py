"""Builds the `tokenizers.Tokenizer` that does what llama.cpp does with a header's vocabulary."""

from collections.abc import Callable
from typing import Any

from tokenizers import AddedToken, Regex, Tokenizer
from tokenizers import decoders as dec
from tokenizers import normalizers as norm
from tokenizers import pre_tokenizers as pre
from tokenizers.models import BPE, Unigram, WordPiece
from tokenizers.processors import TemplateProcessing

from ..header import Header
from .pre_tokenizers import PRE_TOKENIZERS
from .vocabulary import INFILL_TOKENS, Model, TokenizerSettings, TokenType, Vocabulary, end_tokens

SPACE = "▁"
ADDED_TYPES = (TokenType.UNKNOWN, TokenType.CONTROL, TokenType.USER_DEFINED)
Ids = dict[str, int]


def build_backend(header: Header, settings: TokenizerSettings, vocabulary: Vocabulary) -> Tokenizer:
    ids = {token: id for id, token in enumerate(vocabulary.tokens)}
    backend: Any = BUILDERS[settings.model](settings, vocabulary, ids)
    backend.add_tokens(_added_tokens(header, vocabulary, ids))
    backend.post_processor = _frame(settings, vocabulary)
    return backend


def _bpe(settings: TokenizerSettings, vocabulary: Vocabulary, ids: Ids) -> Tokenizer:
    row = PRE_TOKENIZERS[settings.pre]
    merges = [
        (left, right)
        for merge in dict.fromkeys(vocabulary.merges)
        if (left := merge[: (cut := merge.find(" ", 1))]) in ids
        and (right := merge[cut + 1 :]) in ids
        and left + right in ids
    ]
    model = BPE(ids, merges, ignore_merges=row.ignore_merges, byte_fallback=not row.is_byte_level)
    steps: list[Any] = [pre.Split(Regex(pattern), "isolated") for pattern in row.patterns]
    if row.is_byte_level:
        backend = Tokenizer(model)
        steps.append(pre.ByteLevel(add_prefix_space=False, use_regex=False))
        backend.decoder = dec.ByteLevel()
    else:
        backend = _with_marked_spaces(model, settings)
    backend.pre_tokenizer = pre.Sequence(steps)
    return backend


def _sentencepiece(settings: TokenizerSettings, vocabulary: Vocabulary, ids: Ids) -> Tokenizer:
    """It has no list of merges: any two tokens may join into a third, the best scored first."""
    ranked = sorted(
        (-score, -len(token), -cut, token[:cut], token[cut:])
        for token, score in zip(vocabulary.tokens, vocabulary.scores, strict=True)
        for cut in range(1, len(token))
        if token[:cut] in ids and token[cut:] in ids
    )
    merges = [(left, right) for *_, left, right in ranked]
    unknown = vocabulary.tokens[settings.unknown_token_id or 0]
    return _with_marked_spaces(BPE(ids, merges, unk_token=unknown, byte_fallback=True), settings)


def _unigram(settings: TokenizerSettings, vocabulary: Vocabulary, ids: Ids) -> Tokenizer:
    floor = min(vocabulary.scores)
    pieces = [
        # No normalized text may come out as a control token.
        (token, floor * len(token) if kind == TokenType.CONTROL else score)
        for token, kind, score in zip(ids, vocabulary.token_type, vocabulary.scores, strict=True)
    ]
    steps: list[Any] = [norm.NFC()] if settings.nfc else []
    if vocabulary.precompiled_charsmap:
        steps.append(
            norm.Precompiled(bytes(byte & 0xFF for byte in vocabulary.precompiled_charsmap))
        )
    if settings.remove_extra_whitespaces:
        steps += [norm.Replace(Regex(" +"), " "), norm.Replace(Regex(r"\A | \z"), "")]
    return _with_marked_spaces(Unigram(pieces, settings.unknown_token_id), settings, *steps)


def _wordpiece(settings: TokenizerSettings, vocabulary: Vocabulary, ids: Ids) -> Tokenizer:
    """The file marks the pieces that begin a word, and WordPiece marks those that do not."""

    unflagged = _unflagged_controls(ids)

    def respell(token: str, kind: int) -> str:
        if kind in ADDED_TYPES or token in unflagged or (token[0], token[-1]) == ("[", "]"):
            return token
        return token[1:] if token.startswith(SPACE) and token != SPACE else f"##{token}"

    tokens = list(map(respell, vocabulary.tokens, vocabulary.token_type))
    unknown = tokens[settings.unknown_token_id or 0]
    backend = Tokenizer(WordPiece({t: id for id, t in enumerate(tokens)}, unk_token=unknown))
    backend.normalizer = norm.BertNormalizer(
        lowercase=settings.lowercase, strip_accents=settings.strip_accents
    )
    backend.pre_tokenizer = pre.BertPreTokenizer()
    backend.decoder = dec.WordPiece()
    return backend


BUILDERS: dict[Model, Callable[[TokenizerSettings, Vocabulary, Ids], Tokenizer]] = {
    "gpt2": _bpe,
    "gemma4": _bpe,
    "llama": _sentencepiece,
    "t5": _unigram,
    "bert": _wordpiece,
}


def _with_marked_spaces(model: Any, settings: TokenizerSettings, *first_steps: Any) -> Tokenizer:
    """SentencePiece's spelling. Its leading space also follows each added token."""
    has_prefix = settings.add_space_prefix and settings.model in ("llama", "t5")
    prefix: list[Any] = [norm.Prepend(SPACE)] if has_prefix else []
    strip: list[Any] = [dec.Strip(" ", left=1)] if has_prefix else []
    backend = Tokenizer(model)
    backend.normalizer = norm.Sequence([*first_steps, *prefix, norm.Replace(" ", SPACE)])
    backend.decoder = dec.Sequence(
        [dec.Replace(SPACE, " "), dec.ByteFallback(), dec.Fuse(), *strip]
    )
    return backend


def _added_tokens(header: Header, vocabulary: Vocabulary, ids: Ids) -> list[AddedToken]:
    """Those that are found in a text before it is split. A header has no key for their blanks."""
    types = zip(vocabulary.tokens, vocabulary.token_type, strict=True)
    is_special = {t: kind != TokenType.USER_DEFINED for t, kind in types if kind in ADDED_TYPES}
    is_special |= dict.fromkeys(_unflagged_controls(ids), True)
    if "<|tool_response>" in ids:
        is_special.pop("</s>", None)
    name = str(header.metadata.get("general.name")).lower()
    is_phi3 = "phi-3" in name or "phi3" in name
    return [
        AddedToken(
            token,
            special=special,
            normalized=False,
            rstrip=is_phi3 and token not in ("<unk>", "<s>", "<|endoftext|>"),
        )
        for token, special in is_special.items()
    ]


def _unflagged_controls(ids: Ids) -> list[str]:
    return [token for token in (*end_tokens(ids), *INFILL_TOKENS) if token in ids]


def _frame(settings: TokenizerSettings, vocabulary: Vocabulary) -> TemplateProcessing:
    """The special tokens around a text, and around a query and a document."""
    bos, eos, separator = settings.bos_token_id, settings.eos_token_id, settings.separator_token_id
    if settings.model == "bert":
        head, tail, between = [bos], [separator], []
    else:
        head, tail = [bos] * settings.add_bos_token, [eos] * settings.add_eos_token
        between = [separator]

    def named(token_ids: list[int | None], segment: int = 0) -> list[str]:
        return [f"t{id}:{segment}" for id in token_ids if id is not None]

    single = [*named(head), "$A", *named(tail)]
    specials = [
        {"id": f"t{id}", "ids": [id], "tokens": [vocabulary.tokens[id]]}
        for id in {bos, eos, separator}
        if id is not None
    ]
    return TemplateProcessing(single, [*single, *named(between), "$B:1", *named(tail, 1)], specials)
