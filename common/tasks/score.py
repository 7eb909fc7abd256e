"""Scores candidate continuations of one prompt by their log-probability under the model."""

import asyncio
import math
from collections.abc import Sequence
from contextlib import aclosing
from dataclasses import dataclass

from ..engine import Feature, GenerateRequest, PromptInfo, Sampling, TokenLogprob
from ..errors import EngineError, InvalidRequest
from ..pipeline.model import Model
from ..pipeline.request import Request
from .dispatch import admit, map_bounded


@dataclass(frozen=True, slots=True)
class Score:
    tokens: list[TokenLogprob]
    """The candidate's tokens, from the first that differs from the prompt's own tokenization."""

    @property
    def logprob(self) -> float:
        return math.fsum(token.logprob for token in self.tokens)

    @property
    def mean_logprob(self) -> float:
        return self.logprob / max(len(self.tokens), 1)


async def score(model: Model, prompt: str, candidates: Sequence[str]) -> list[Score]:
    """One score for each candidate, in order. The prompt is raw text."""
    model.validator.require(Feature.GENERATE)
    with admit(model, "score", Feature.PROMPT_LOGPROBS) as record:
        prompt_ids = await asyncio.to_thread(_encode_prompt, model, prompt, candidates)

        async def run(candidate: str) -> list[TokenLogprob]:
            request = await asyncio.to_thread(_plan, model, prompt, prompt_ids, candidate)
            if request is None:
                return []
            info = await _prefill(model, request)
            record.prompt = PromptInfo(
                record.prompt.num_tokens + info.num_tokens,
                record.prompt.num_cached_tokens + info.num_cached_tokens,
            )
            return info.logprobs or []

        # One candidate goes alone, and leaves the prompt in the prefix cache for the others.
        remaining = iter(candidates)
        scored: list[list[TokenLogprob]] = []
        for candidate in remaining:
            scored.append(await run(candidate))
            if scored[-1]:
                break
        scored += await map_bounded(run, list(remaining))
    return [Score(tokens) for tokens in scored]


def _encode_prompt(model: Model, prompt: str, candidates: Sequence[str]) -> list[int]:
    if not candidates:
        raise InvalidRequest("there are no candidates; send at least one")
    model.config.limits.check("max_documents", len(candidates), "candidates")
    longest = len(prompt) + max(map(len, candidates))
    model.config.limits.check("max_text_chars", longest, "characters of prompt and candidate")
    token_ids = _encode(model, prompt)
    if not token_ids:
        raise InvalidRequest("the prompt is empty, so nothing predicts a candidate; send a prompt")
    return token_ids


def _encode(model: Model, text: str) -> list[int]:
    model.tokenizer.check_fits(text, model.info.context_length)
    return model.tokenizer.encode(text)


def _plan(
    model: Model, prompt: str, prompt_ids: list[int], candidate: str
) -> GenerateRequest | None:
    """None if the candidate adds no token."""
    # Tokenized as one text, since a token can span the join.
    token_ids = _encode(model, prompt + candidate)
    pairs = enumerate(zip(prompt_ids, token_ids, strict=False))
    start = next((index for index, (a, b) in pairs if a != b), len(prompt_ids))
    if start == 0:  # That token swallowed the whole prompt, and nothing precedes it.
        token_ids = prompt_ids + model.tokenizer.encode(candidate, add_special_tokens=False)
        start = len(prompt_ids)
    if start >= len(token_ids):
        return None
    sampling = Sampling(max_tokens=1, temperature=0, prompt_logprobs=0, prompt_logprobs_start=start)
    draft = model.planner.plan(Request(prompt=token_ids, sampling=sampling, detokenize=False))
    return draft.plans[0].request


async def _prefill(model: Model, request: GenerateRequest) -> PromptInfo:
    async with aclosing(model.engine.generate(request)) as steps:
        infos = [step.prompt async for step in steps if step.prompt]
    num_wanted = len(request.token_ids) - request.sampling.prompt_logprobs_start
    if not infos or len(infos[0].logprobs or ()) != num_wanted:
        raise EngineError("the engine did not score every token of a candidate")
    return infos[0]
