"""Token ids to text, a few at a time."""

import codecs
from collections.abc import Collection, Iterable

from .tokenizer import Tokenizer


class Detokenizer:
    """Joins the tokens' bytes and holds back an unfinished character.

    Decoding a window of ids again on each step would cost several times more, and logprobs need
    each token's bytes anyway.
    """

    __slots__ = ("_drops_space", "_hidden_ids", "_pending", "_token_bytes")

    def __init__(
        self, tokenizer: Tokenizer, hidden_ids: Collection[int] = (), *, begins_text: bool = False
    ) -> None:
        """`begins_text` says that the ids do not continue a prompt."""
        self._drops_space = begins_text and tokenizer.adds_leading_space
        self._token_bytes = tokenizer.token_bytes
        self._hidden_ids = hidden_ids
        self._pending = b""

    def feed(self, token_ids: Iterable[int]) -> str:
        data = bytearray(self._pending)
        for token_id in token_ids:
            if token_id not in self._hidden_ids:
                data += self._token_bytes(token_id)
        if self._drops_space and data:
            data, self._drops_space = data.removeprefix(b" "), False
        text, num_used = codecs.utf_8_decode(data, "replace", False)
        self._pending = data[num_used:]
        return text

    def finish(self) -> str:
        pending, self._pending = self._pending, b""
        return pending.decode(errors="replace")
