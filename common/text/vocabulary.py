"""llguidance's view of a tokenizer: a trie of each token's bytes, from which it computes masks."""

from collections.abc import Sequence
from copy import copy
from typing import TYPE_CHECKING, Any

from llguidance import LLTokenizer

from ..errors import Unsupported

if TYPE_CHECKING:
    from tokenizers import Tokenizer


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
        return LLTokenizer(source.to_str(), size, list(eos_token_ids) or None)
    except ValueError as error:
        raise Unsupported(
            f"this model's tokenizer does not support constrained decoding: {error}"
        ) from None


def backend_of(hf_tokenizer: Any) -> "Tokenizer":
    """The `tokenizers.Tokenizer` inside one of transformers' tokenizers."""
    if (backend := getattr(hf_tokenizer, "backend_tokenizer", None)) is None:
        raise Unsupported("constrained decoding needs a model with a tokenizer.json")
    return backend
