# pyright: reportMissingImports=false
"""`generation_rules.py` for the model runner that vLLM 0.36 removed, and that CPU builds use."""

from collections.abc import Callable
from functools import partial

import torch
from vllm.sampling_params import SamplingParams
from vllm.v1.sample.logits_processor import BatchUpdate, LogitsProcessor
from vllm.v1.sample.logits_processor.builtin import process_dict_updates

from ..shared.generation_rules import RULES_KEY, apply_encoded


class RulesProcessor(LogitsProcessor):
    """vLLM's own adapter class would raise, and so end the engine, on input embeddings."""

    def __init__(self, *_: object) -> None:
        self._rows: dict[int, Callable[[torch.Tensor], None]] = {}

    def is_argmax_invariant(self) -> bool:
        return False

    def update_state(self, batch_update: BatchUpdate | None) -> None:
        process_dict_updates(self._rows, batch_update, _follow)

    def apply(self, logits: torch.Tensor) -> torch.Tensor:
        for index, apply in self._rows.items():
            apply(logits[index])
        return logits


def _follow(
    params: SamplingParams, prompt: list[int] | None, output: list[int]
) -> Callable[[torch.Tensor], None] | None:
    """vLLM keeps appending to `output`."""
    encoded = (params.extra_args or {}).get(RULES_KEY)
    return encoded and partial(apply_encoded, encoded, prompt or [], output)
