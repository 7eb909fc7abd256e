# pyright: reportMissingImports=false
"""Logprobs are the model's own. SGLang takes them after bias, penalties and the grammar."""

from collections.abc import Callable
from typing import Any

import torch
from sglang.srt.sampling.sampling_pipeline import SamplingPipeline

from .hooks import around


def install() -> None:
    around(SamplingPipeline, "sample")(_sample)


def _sample(
    sample: Callable[..., torch.Tensor],
    self: Any,
    logits_output: Any,
    forward_batch: Any,
    **kwargs: Any,
) -> torch.Tensor:
    batch = forward_batch
    if not (batch.return_logprob and batch.sampling_info.facts.edits_logits):
        return sample(self, logits_output, batch, **kwargs)
    logprobs = torch.log_softmax(logits_output.next_token_logits, dim=-1)
    token_ids = sample(self, logits_output, batch, **kwargs)
    self.sampler.output_logprob_processor.compute_logprobs(
        logprobs, batch.top_logprobs_nums, batch.token_ids_logprobs, token_ids
    ).write_output_to(logits_output)
    return token_ids
