"""Constrained decoding: llguidance says which tokens a grammar allows next."""

import threading
import time
from weakref import WeakSet, WeakValueDictionary

import numpy as np
from llguidance import LLMatcher, LLParserLimits, LLTokenizer
from numpy.typing import NDArray

from ....common.allocator import return_freed_memory
from ....common.config.schema import ModelConfig
from ....common.errors import InvalidRequest
from ....common.text.tokenizer import Tokenizer
from ....common.text.vocabulary import build_vocabulary, describe_gaps

LIMITS = LLParserLimits(verbose_errors=False)  # Verbose errors would quote the output.
# llguidance's own limits let an ambiguous grammar grow ever slower, while the whole batch waits.
# So each has an allowance of processor time, far above the millisecond that a mask usually takes.
SECONDS_PER_TOKEN = 0.05
MAX_SAVED_SECONDS = 1.0
MAX_ALLOWANCES = 8
"""However many sequences a request has, together they get no more allowances than this."""


class GrammarMatcher:
    """One request's place in its grammar. Its methods raise `InvalidRequest` if that fails."""

    def __init__(
        self,
        tokenizer: LLTokenizer,
        text: str,
        stop_token_ids: tuple[int, ...],
        siblings: "WeakSet[GrammarMatcher]",
        begins_with_space: bool = False,
    ) -> None:
        self._text = text  # Kept, so that its id cannot pass to another request's grammar.
        self._siblings = siblings
        siblings.add(self)
        if begins_with_space:
            text = f'start: " " text\ntext: %lark {{\n{text}\n}}'
        self._tokenizer = tokenizer
        self._matcher = LLMatcher(tokenizer, text, log_level=0, limits=LIMITS)
        self._eos_token_ids = tokenizer.eos_tokens
        self._stop_token_ids = list(stop_token_ids)
        self._allowance = MAX_SAVED_SECONDS
        self.forced_tokens: list[int] = []
        """Those that must come next, whatever the model thinks."""
        # The first mask builds most of the lexer, so it is made here, off the step thread.
        self._look_ahead()

    @property
    def is_finished(self) -> bool:
        return self._matcher.is_stopped()

    def forbidden(self, vocab_size: int) -> NDArray[np.bool_]:
        """True for each token that may not come next."""
        bits = np.frombuffer(self._bitmask, np.uint8)
        mask = np.unpackbits(bits, count=vocab_size, bitorder="little") == 0
        if self._matcher.is_accepting():
            mask[[token for token in self._eos_token_ids if token < vocab_size]] = True
            mask[self._stop_token_ids] = False
        return mask

    def advance(self, token_id: int) -> None:
        started = time.thread_time()
        self._matcher.consume_token(token_id)
        self._look_ahead()
        spent = time.thread_time() - started
        share = min(1.0, MAX_ALLOWANCES / len(self._siblings))
        earned = share * SECONDS_PER_TOKEN
        self._allowance = min(self._allowance + earned, share * MAX_SAVED_SECONDS) - spent
        if self._allowance < 0:
            raise _failure(f"it keeps taking over {earned * 1000:.0f} ms a token")

    def _look_ahead(self) -> None:
        self.forced_tokens = [] if self.is_finished else self._matcher.compute_ff_tokens()
        if any(map(self._tokenizer.is_special_token, self.forced_tokens)):  # It may be <unk>.
            forced_text = self._matcher.compute_ff_bytes().decode(errors="ignore")
            if gaps := describe_gaps(self._tokenizer, forced_text):
                raise _unspellable(gaps)
        self._bitmask = self._matcher.compute_bitmask()
        if self._matcher.is_error():
            reason = self._matcher.get_error().partition("\n")[0][:300]
            if reason.startswith("NoExtension") and (gaps := describe_gaps(self._tokenizer)):
                raise _unspellable(f"no token continues it, and {gaps}, among others")
            raise _failure(reason)


def _failure(reason: str) -> InvalidRequest:
    return InvalidRequest(f"the grammar cannot be enforced: {reason}; correct or simplify it")


def _unspellable(reason: str) -> InvalidRequest:
    return InvalidRequest(
        f"the grammar cannot be enforced: {reason}; use a grammar that does without those "
        "characters, or another model"
    )


class MatcherFactory:
    """Builds the token trie on first use, since it takes a second and most models never need it."""

    def __init__(self, config: ModelConfig, vocab_size: int, *, begins_text: bool = False) -> None:
        """`begins_text` says that the output does not continue the prompt.

        A SentencePiece model then writes a space first, which the detokenizer drops. The grammar
        asks for that space, or it would forbid the model every word that a text can begin with.
        """
        self._config = config
        self._begins_text = begins_text
        self._begins_with_space = False
        self._vocab_size = vocab_size
        self._tokenizer: LLTokenizer | None = None
        self._siblings = WeakValueDictionary[int, WeakSet[GrammarMatcher]]()
        self._lock = threading.Lock()

    def compile(self, text: str, stop_token_ids: tuple[int, ...]) -> GrammarMatcher:
        with self._lock:
            if self._tokenizer is None:
                self._tokenizer = self._load_tokenizer()
                return_freed_memory()
            # The sequences of one request hold the very same string, and no others do.
            siblings = self._siblings.setdefault(id(text), WeakSet())
        return GrammarMatcher(
            self._tokenizer, text, stop_token_ids, siblings, self._begins_with_space
        )

    def _load_tokenizer(self) -> LLTokenizer:
        config = self._config
        tokenizer = Tokenizer.for_model(config)
        self._begins_with_space = self._begins_text and tokenizer.adds_leading_space
        eos = next(iter(config.checkpoint.eos_token_ids), tokenizer.info.eos_id)
        return build_vocabulary(tokenizer.backend, [] if eos is None else [eos], self._vocab_size)
