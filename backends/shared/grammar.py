"""Makes up for two gaps in the llguidance back ends of vLLM and TensorRT-LLM.

Those engines end a grammar with the tokenizer's end-of-sequence token, whichever stop tokens the
request has. They also force that token when a grammar fails midway, as a very complex one can, so a
truncated answer would look complete. `GrammarChecker` replays the output to tell the two apart.
"""

import asyncio
import functools
from typing import Any

from llguidance import LLMatcher, LLTokenizer
from msgspec.structs import replace

from ...common.engine import GenerateRequest, Step
from ...common.errors import InvalidRequest
from ...common.text.vocabulary import backend_of, build_vocabulary


class GrammarChecker:
    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        self._end_token_id: int = tokenizer.eos_token_id

    def stop_token_ids(self, request: GenerateRequest) -> list[int]:
        ids = list(request.sampling.stop_token_ids)
        if request.grammar is not None and self._end_token_id not in ids:
            ids.append(self._end_token_id)
        return ids

    async def validate(self, grammar: str) -> None:
        await asyncio.to_thread(self._compile, grammar)

    async def finish(self, request: GenerateRequest, token_ids: list[int], step: Step) -> Step:
        """Correct the request's last step, or raise if its grammar failed.

        `token_ids` is the request's whole output.
        """
        if request.grammar is None or step.token_ids[-1:] != [self._end_token_id]:
            return step
        if not await asyncio.to_thread(self._is_whole, request.grammar, token_ids[:-1]):
            raise dead_end(len(token_ids) - 1)
        if self._end_token_id in request.sampling.stop_token_ids:
            return step
        # To the core it is no stop token, and would be text that the grammar does not have.
        logprobs = step.logprobs and step.logprobs[:-1]
        return replace(step, token_ids=step.token_ids[:-1], logprobs=logprobs, finish_reason="stop")

    def _is_whole(self, grammar: str, token_ids: list[int]) -> bool:
        matcher = self._compile(grammar)  # A replay computes no masks, so it is quick.
        return matcher.consume_tokens(token_ids) and matcher.is_accepting()

    def _compile(self, grammar: str) -> LLMatcher:
        matcher = LLMatcher(self._vocabulary, LLMatcher.grammar_from_lark(grammar), log_level=0)
        if matcher.is_error():
            raise InvalidRequest(f"the grammar is not valid: {matcher.get_error()}")
        return matcher

    @functools.cached_property
    def _vocabulary(self) -> LLTokenizer:
        # Mistral's tokenizers bring their own.
        own = getattr(self._tokenizer, "llg_tokenizer", None)
        return own or build_vocabulary(backend_of(self._tokenizer), [self._end_token_id])


def dead_end(num_tokens: int) -> InvalidRequest:
    return InvalidRequest(
        f"the grammar could not go on after {num_tokens} tokens; simplify it, and check that "
        "logit_bias and bad words leave it a way forward"
    )
