"""llguidance's view of a tokenizer: a trie of each token's bytes, from which it computes masks."""

import json
import string
from collections.abc import Sequence
from copy import copy
from typing import TYPE_CHECKING, Any

from llguidance import LLTokenizer

from ..errors import Unsupported

if TYPE_CHECKING:
    from tokenizers import Tokenizer

SPACE_PIECE = "\u2581"
"""How SentencePiece spells a space."""
COMMON_CHARACTERS = string.digits + string.ascii_letters + string.punctuation + " \n"


def build_vocabulary(
    tokenizer: "Tokenizer | str", eos_token_ids: Sequence[int], num_logits: int = 0
) -> LLTokenizer:
    """Build the trie from a `tokenizers.Tokenizer` or its JSON. It takes a second, so keep it.

    A model can have more logits than its tokenizer has tokens, or fewer. Masks cover both.
    """
    from tokenizers import Tokenizer  # A server imports nothing slow before its first load.

    source: Any = Tokenizer.from_str(tokenizer) if isinstance(tokenizer, str) else tokenizer
    if source.padding or source.truncation:
        # llguidance tokenizes the text that a grammar forces, which must not be padded or cut.
        source = copy(source)
        source.no_padding()
        source.no_truncation()
    size = max(num_logits, max(source.get_vocab().values()) + 1)
    try:
        return LLTokenizer(_for_llguidance(source), size, list(eos_token_ids) or None)
    except ValueError as error:
        raise Unsupported(
            f"this model's tokenizer does not support constrained decoding: {error}"
        ) from None


def _for_llguidance(tokenizer: Any) -> str:
    """The tokenizer's JSON, with a Metaspace decoder (T5's) in a form that llguidance knows.

    That form also keeps every space of a forced text, where T5's own would merge or add some.
    """
    if type(tokenizer.decoder).__name__ != "Metaspace":
        return tokenizer.to_str()
    mark = tokenizer.decoder.replacement

    def replacing(old: str, new: str) -> dict[str, Any]:
        return {"type": "Replace", "pattern": {"String": old}, "content": new}

    decoder = {"type": "Sequence", "decoders": [replacing(mark, " "), {"type": "ByteFallback"}]}
    parts = {"normalizer": replacing(" ", mark), "pre_tokenizer": None, "decoder": decoder}
    return json.dumps(json.loads(tokenizer.to_str()) | parts)


def describe_gaps(vocabulary: LLTokenizer, text: str = COMMON_CHARACTERS) -> str:
    """Names the characters of `text` that no token spells, or is empty. T5 lacks even `{`."""
    missing = [
        repr(character)
        for character in dict.fromkeys(text)
        if any(map(vocabulary.is_special_token, vocabulary.tokenize_str(character)))
    ]
    return f"this model's vocabulary cannot spell {', '.join(missing[:16])}" if missing else ""


def backend_of(hf_tokenizer: Any) -> "Tokenizer":
    """The `tokenizers.Tokenizer` inside one of transformers' tokenizers."""
    if (backend := getattr(hf_tokenizer, "backend_tokenizer", None)) is None:
        raise Unsupported("constrained decoding needs a model with a tokenizer.json")
    return backend
