# pyright: reportMissingImports=false
"""Prompt logprobs for the end of a prompt, with its beginning taken from the prefix cache.

vLLM bypasses the cache for prompt logprobs, so scoring ten candidates would compute their shared
prompt ten times. It can be told to read the cache anyway, and then the positions that the hit
covers go unscored. Nothing caps the hit, so where it reaches into the wanted positions, those are
scored again on a shorter prompt.
"""

from collections.abc import Awaitable, Callable

from vllm.outputs import RequestOutput
from vllm.sampling_params import RequestOutputKind, SamplingParams

from ...common.engine import TokenLogprob
from ..shared.logprobs import read_logprobs

RunOnce = Callable[[list[int], SamplingParams], Awaitable[RequestOutput]]

# Each try that reads the cache scores one more block, so past this many tokens one full pass wins.
MAX_STEPWISE_TOKENS = 256


async def read_prompt_logprobs(
    output: RequestOutput, start: int, num_top: int, run_once: RunOnce
) -> list[TokenLogprob]:
    """The logprobs of the prompt from position `start` on, given a request's first output."""
    token_ids = output.prompt_token_ids
    scored = _scored_tail(output, start, num_top)
    while (last := len(token_ids) - len(scored) - 1) >= start:
        # A hit never covers a whole prompt, so cutting it at `last` frees the block before. The
        # token at `last` is forced as the output, whose logprobs are from before the forcing.
        params = SamplingParams(
            max_tokens=1,
            temperature=0,
            allowed_token_ids=[token_ids[last]],
            logprobs=num_top,
            prompt_logprobs=num_top,
            skip_reading_prefix_cache=last - start > MAX_STEPWISE_TOKENS,
            output_kind=RequestOutputKind.FINAL_ONLY,
            detokenize=False,
        )
        output = await run_once(token_ids[:last], params)
        forced = read_logprobs([token_ids[last]], output.outputs[0].logprobs, num_top)
        scored = _scored_tail(output, start, num_top) + forced + scored
    return scored


def _scored_tail(output: RequestOutput, start: int, num_top: int) -> list[TokenLogprob]:
    # For cached positions one of vLLM's model runners returns no rows, and the other returns
    # uninitialised ones. Both end at the prompt's last token, and both begin with a None.
    token_ids, rows = output.prompt_token_ids, output.prompt_logprobs or []
    first = max(start, (output.num_cached_tokens or 0) + 1, len(token_ids) - len(rows) + 1)
    count = len(token_ids) - first
    return read_logprobs(token_ids[first:], rows[-count:], num_top) if count > 0 else []
