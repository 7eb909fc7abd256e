# pyright: reportMissingImports=false
"""llguidance gets the core's vocabulary, and a grammar that fails midway is an error.

SGLang builds the vocabulary during the load, and fails the load if it cannot: for a tokenizer with
more tokens than the model has logits (Gemma 3 1B), or one that is not of the `tokenizers` library
(Mistral's tekken, Kimi). Here such a model loads, and only grammars are refused if they must be.
"""

import logging
from collections.abc import Callable
from typing import Any

from llguidance import LLTokenizer
from sglang.srt.constrained import llguidance_backend

from ....common.config.schema import ModelConfig
from ....common.pipeline.codec import Codec
from ....common.text.vocabulary import build_vocabulary
from .hooks import around

log = logging.getLogger(__name__)


def install(config: ModelConfig) -> None:
    @around(llguidance_backend, "_create_llguidance_tokenizer")
    def _(_: Any, tokenizer: Any, n_vocab: int | None, eos_token: Any) -> LLTokenizer | None:
        try:
            codec = Codec.read(config)  # A grammar must end on an id that the core stops on.
            return build_vocabulary(codec.tokenizer.backend, codec.eos_token_ids, n_vocab or 0)
        except Exception as error:  # Tokenizer loaders raise every kind of exception.
            log.warning("grammars are off: %s", error)
            return None

    around(llguidance_backend.GuidanceGrammar, "accept_token")(_accept_token)


def is_available(scheduler: Any) -> bool:
    backend = scheduler.grammar_manager.grammar_backend
    # With a reasoning parser, SGLang wraps one back end in another.
    backend = getattr(backend, "grammar_backend", backend)
    return getattr(backend, "llguidance_tokenizer", None) is not None


def _accept_token(accept: Callable[..., None], self: Any, token: int) -> None:
    """A matcher that has passed its limits allows only the end, which would look like success."""
    if self.ll_matcher.is_error():
        raise ValueError(self.ll_matcher.get_error())
    accept(self, token)
