# pyright: reportMissingImports=false
"""Runs in the scheduler's process, and gives SGLang's generation the seam's meaning."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import msgspec
import numpy as np
import torch
from sglang.srt.constrained import llguidance_backend
from sglang.srt.layers.sampler import Sampler
from sglang.srt.managers.req import FINISH_MATCHED_TOKEN, Req
from sglang.srt.model_executor.model_runner import ModelRunner
from sglang.srt.sampling.custom_logit_processor import (
    CustomLogitProcessor,
    output_ids_with_uncommitted,
)
from sglang.srt.sampling.sampling_pipeline import SamplingPipeline

from ...common.engine import Sampling
from .patching import around
from .penalties import Row, apply_penalties
from .sampling import PENALTIES_KEY


class Penalties(CustomLogitProcessor):
    supports_uncommitted_output_ids = True

    def __call__(self, logits: torch.Tensor, params: list[dict[str, Any]]) -> torch.Tensor:
        apply_penalties(logits, [_read_row(row) for row in params])
        return logits


def correct_generation(eos_token_ids: tuple[int, ...]) -> None:
    # A grammar must end on an id that the core stops on. None is the tokenizer's own.
    around(llguidance_backend, "_normalize_eos_token_ids")(lambda *_: list(eos_token_ids) or None)
    around(Req, "_check_token_based_finish")(_stop_on_given_ids_only)
    around(SamplingPipeline, "sample")(_report_raw_logprobs)
    around(Sampler, "_sample_from_probs")(_apply_top_p_within_top_k)
    around(llguidance_backend.GuidanceGrammar, "accept_token")(_fail_with_the_matcher)
    around(ModelRunner, "_extend_forward_kwargs")(_inject_at_the_embedding_layer)


def _read_row(params: dict[str, Any]) -> Row:
    req = params["__req__"]
    # The ids under input embeddings are filler.
    prompt = req.origin_input_ids_unpadded if req.positional_embed_overrides is None else ()
    output = output_ids_with_uncommitted(req, params)
    return Row(
        _decode(params[PENALTIES_KEY]), np.array(prompt, np.int64), np.array(output, np.int64)
    )


@functools.lru_cache(maxsize=1024)
def _decode(text: str) -> Sampling:
    return msgspec.json.decode(text, type=Sampling)


def _stop_on_given_ids_only(_: Callable[..., bool], req: Req, new_ids: list[int]) -> bool:
    """SGLang adds the checkpoint's end-of-sequence ids, and `ignore_eos` ignores all stop ids."""
    stop_ids = req.sampling_params.stop_token_ids or ()
    for index, token_id in enumerate(new_ids):
        if token_id in stop_ids:
            req.finished_reason = FINISH_MATCHED_TOKEN(matched=token_id)
            req.finished_len = len(req.output_ids) - len(new_ids) + index + 1
            return True
    return False


def _report_raw_logprobs(
    sample: Callable[..., torch.Tensor], pipeline: Any, output: Any, batch: Any, **kwargs: Any
) -> torch.Tensor:
    """SGLang takes logprobs after bias, penalties and the grammar have changed the logits."""
    if not (batch.return_logprob and batch.sampling_info.facts.edits_logits):
        return sample(pipeline, output, batch, **kwargs)
    logprobs = torch.log_softmax(output.next_token_logits, dim=-1)
    token_ids = sample(pipeline, output, batch, **kwargs)
    pipeline.sampler.output_logprob_processor.compute_logprobs(
        logprobs, batch.top_logprobs_nums, batch.token_ids_logprobs, token_ids
    ).write_output_to(output)
    return token_ids


def _apply_top_p_within_top_k(
    sample: Callable[..., Any], sampler: Sampler, probs: torch.Tensor, info: Any, *args: Any
) -> Any:
    """SGLang measures top-p on the whole vocabulary; the other engines on what top-k has left."""
    if info.facts.need_top_k and info.facts.need_top_p:
        vocab_size = probs.shape[-1]
        best = probs.topk(min(info.facts.max_top_k or vocab_size, vocab_size)).values
        is_kept = torch.arange(best.shape[-1], device=best.device) < info.top_ks[:, None]
        top_ps = info.top_ps * (best * is_kept).sum(dim=-1)
        # The other rows keep their exact value, so that a seeded draw is the same in any batch.
        needs_both = (info.top_ps < 1) & (info.top_ks < vocab_size)
        info = dataclasses.replace(info, top_ps=torch.where(needs_both, top_ps, info.top_ps))
    return sample(sampler, probs, info, *args)


def _fail_with_the_matcher(accept: Callable[..., None], grammar: Any, token_id: int) -> None:
    """A matcher that has passed its limits allows only the end, which would look like success."""
    if grammar.ll_matcher.is_error():
        raise ValueError(grammar.ll_matcher.get_error())
    accept(grammar, token_id)


def _inject_at_the_embedding_layer(
    build: Callable[..., dict[str, Any]], runner: ModelRunner, batch: Any, *args: Any, **kwargs: Any
) -> dict[str, Any]:
    """SGLang hands the whole batch to the model as `input_embeds`, which some models ignore and
    others (Granite) fail to scale. As the embedding layer's output, they are treated as tokens."""
    forward_kwargs = build(runner, batch, *args, **kwargs)
    if batch.replace_embeds is None:
        return forward_kwargs
    del forward_kwargs["input_embeds"]

    def overwrite(_layer: torch.nn.Module, _inputs: Any, output: torch.Tensor) -> None:
        hook.remove()
        output[batch.replace_positions] = batch.replace_embeds.to(output.dtype)

    hook = runner.model.get_input_embeddings().register_forward_hook(overwrite)
    return forward_kwargs
