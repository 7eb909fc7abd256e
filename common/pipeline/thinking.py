"""Holds a model's reasoning to a budget of tokens, on any engine.

When the budget runs out, the engine's request is aborted. A second request continues from the
same tokens plus the marker that closes the reasoning, and finds nearly all of them in the prefix
cache. Whoever reads the steps sees one sequence, as if the model had written the marker itself.
"""

from collections.abc import AsyncGenerator
from contextlib import aclosing
from dataclasses import dataclass

from msgspec.structs import replace

from ..engine import Engine, GenerateRequest, Step, TokenLogprob
from ..engine.context import clamp_max_tokens
from ..parsing.formats.syntax import ReasoningBlock, ReasoningFormat
from ..parsing.formats.tool_calls import HARMONY
from ..text.detokenizer import Detokenizer
from ..text.tokenizer import Tokenizer


@dataclass(frozen=True, slots=True)
class ThinkingBudget:
    max_tokens: int
    format: ReasoningFormat
    opened: ReasoningBlock | None
    """The block of reasoning that the prompt left open."""
    answer_grammar: str | None
    """What remains of the request's grammar once the reasoning is closed."""


def closer_of(reasoning_format: ReasoningFormat, block: ReasoningBlock) -> str:
    """In gpt-oss's format the answer is a message of its own, whose header is written too."""
    return block.close[0] + ("<|start|>assistant" if reasoning_format.name == HARMONY else "")


async def generate_within_budget(
    engine: Engine, request: GenerateRequest, budget: ThinkingBudget, tokenizer: Tokenizer
) -> AsyncGenerator[Step, None]:
    meter = _Meter(budget, tokenizer)
    generated: list[int] = []
    prompt_length = 0
    async with aclosing(engine.generate(request)) as steps:
        async for step in steps:
            prompt_length = step.prompt.num_tokens if step.prompt else prompt_length
            count = meter.take(step.token_ids)
            generated += step.token_ids[:count]
            if count < len(step.token_ids):
                break
            yield step
        else:
            return

    limit = clamp_max_tokens(request.sampling.max_tokens, prompt_length, engine.info.context_length)
    closer = tokenizer.encode(meter.missing_closer(), add_special_tokens=False)
    closer = closer[: limit - len(generated)]
    generated += closer
    logprobs = step.logprobs and [*step.logprobs[:count], *(TokenLogprob(i, 0.0) for i in closer)]
    reason = "length" if len(generated) == limit else None
    yield Step([*step.token_ids[:count], *closer], logprobs, step.prompt, reason)
    if reason is None:
        rest = _continue_after(request, generated, limit, tokenizer)
        async with aclosing(engine.generate(replace(rest, grammar=budget.answer_grammar))) as steps:
            async for step in steps:
                yield replace(step, prompt=None)


def _continue_after(
    request: GenerateRequest, generated: list[int], limit: int, tokenizer: Tokenizer
) -> GenerateRequest:
    sampling = replace(
        request.sampling,
        max_tokens=limit - len(generated),
        min_tokens=max(request.sampling.min_tokens - len(generated), 0),
        prompt_logprobs=None,
    )
    text = request.text and request.text + Detokenizer(tokenizer).feed(generated)
    # No longer in a group or paired with a prefill, as its prompt is now its own.
    return replace(
        request,
        token_ids=request.token_ids + generated,
        text=text,
        sampling=sampling,
        group=0,
        disaggregation=None,
    )


class _Meter:
    """Follows the output's text, and counts the tokens between the reasoning's markers."""

    def __init__(self, budget: ThinkingBudget, tokenizer: Tokenizer) -> None:
        self._format = budget.format
        self._block = budget.opened
        self._num_left = budget.max_tokens
        self._detokenizer = Detokenizer(tokenizer)
        self._recent: str = ""
        self._is_over = False

    def take(self, token_ids: list[int]) -> int:
        """How many of these tokens may stay. Fewer than all means that the budget is spent."""
        for count, token_id in enumerate(token_ids):
            if self._is_over:
                break
            if self._block and self._num_left == 0:
                return count
            self._read(self._detokenizer.feed((token_id,)))
        return len(token_ids)

    def missing_closer(self) -> str:
        """The closing marker, less any start of it that the model has just written."""
        assert self._block
        closer = closer_of(self._format, self._block)
        written = max(n for n in range(len(closer)) if self._recent.endswith(closer[:n]))
        return closer[written:]

    def _read(self, piece: str) -> None:
        text = self._recent + piece
        if self._block:
            self._num_left -= 1
            self._is_over = any(closer in text for closer in self._block.close)
            self._recent = text[-max(map(len, self._block.close)) :]
        elif block := self._format.block_starting(text):
            self._block, self._recent = block, ""
        else:
            self._recent = text.lstrip()
            self._is_over = not any(b.open.startswith(self._recent) for b in self._format.blocks)
