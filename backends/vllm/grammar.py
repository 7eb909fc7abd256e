"""Covers for two things that vLLM's llguidance back end leaves out.

It ends a grammar with the tokenizer's end-of-sequence token, whatever the request stops at. And
when a grammar fails, as one that is too complex does midway, it forces that token too, so a cut
answer looks complete.
"""

import functools
from typing import Any

from llguidance import LLMatcher, LLTokenizer
from llguidance.hf import from_tokenizer

from ...common.errors import InvalidRequest


class GrammarChecker:
    def __init__(self, tokenizer: Any) -> None:
        self.end_token_id: int = tokenizer.eos_token_id
        self._tokenizer = tokenizer

    def check(self, grammar: str, token_ids: list[int], *, is_whole: bool) -> None:
        """Replay an output, which takes no masks, and raise if the grammar failed on it."""
        matcher = LLMatcher(self._vocabulary, LLMatcher.grammar_from_lark(grammar), log_level=0)
        if matcher.is_error():
            raise InvalidRequest(f"the grammar is not valid: {matcher.get_error()}")
        if not (is_whole and matcher.consume_tokens(token_ids) and matcher.is_accepting()):
            raise InvalidRequest(
                f"the grammar allowed no token after {len(token_ids)}; simplify it, and check "
                "that logit_bias and bad words leave it a way to go on"
            )

    @functools.cached_property
    def _vocabulary(self) -> LLTokenizer:
        if own := getattr(self._tokenizer, "llg_tokenizer", None):  # Mistral's tokenizers
            return own
        return from_tokenizer(self._tokenizer)
