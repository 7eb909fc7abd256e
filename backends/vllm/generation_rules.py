# pyright: reportMissingImports=false
"""Applies a checkpoint's generation rules in vLLM's worker, as a logits processor."""

from typing import Any

import torch
from vllm.sampling_params import SamplingParams
from vllm.v1.worker.gpu.sample.logits_processor.interface import (
    LogitsContext,
    LogitsProcessor,
    LogitsProcRequestState,
)

from ..shared.generation_rules import RULES_KEY, apply_encoded


class RulesProcessor(LogitsProcessor):
    def __init__(self, vllm_config: Any, req_states: LogitsProcRequestState) -> None:
        self._requests = req_states
        self._rules: dict[int, str | None] = {}
        """By the request's slot."""

    def add_request(self, req_idx: int, sampling_params: SamplingParams) -> bool:
        self._rules[req_idx] = (sampling_params.extra_args or {}).get(RULES_KEY)
        return self._rules[req_idx] is not None

    def apply(self, logits: torch.Tensor, ctx: LogitsContext) -> torch.Tensor:
        slots, positions = ctx.expanded_idx_mapping.tolist(), ctx.pos.tolist()
        for row, slot, position in zip(logits, slots, positions, strict=True):
            if encoded := self._rules.get(slot):
                token_ids = self._requests.all_token_ids.gpu[slot, : position + 1].tolist()
                length = int(self._requests.prompt_len.np[slot])
                apply_encoded(encoded, token_ids[:length], token_ids[length:], row)
        return logits
