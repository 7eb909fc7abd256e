# pyright: reportMissingImports=false
"""Runs the checkpoint's rules and `penalties.py` through SGLang's hook for logit processors."""

import functools
from typing import Any

import msgspec
import numpy as np
import torch
from sglang.srt.sampling.custom_logit_processor import (
    CustomLogitProcessor,
    output_ids_with_uncommitted,
)

from ...common.engine import Sampling
from ..shared.generation_rules import RULES_KEY, apply_encoded
from .penalties import Row, apply_penalties
from .sampling import PENALTIES_KEY


class Penalties(CustomLogitProcessor):
    supports_uncommitted_output_ids = True

    def __call__(self, logits: torch.Tensor, params: list[dict[str, Any]]) -> torch.Tensor:
        rows = [_read_row(each) for each in params]
        for scores, row, each in zip(logits, rows, params, strict=True):
            if RULES_KEY in each:
                apply_encoded(each[RULES_KEY], row.prompt.tolist(), row.output.tolist(), scores)
        apply_penalties(logits, rows)
        return logits


def _read_row(params: dict[str, Any]) -> Row:
    req = params["__req__"]
    # The ids under input embeddings are filler.
    prompt = req.origin_input_ids_unpadded if req.positional_embed_overrides is None else ()
    output = output_ids_with_uncommitted(req, params)
    return Row(
        _decode(params.get(PENALTIES_KEY, "{}")),
        np.array(prompt, np.int64),
        np.array(output, np.int64),
    )


@functools.lru_cache(maxsize=1024)
def _decode(text: str) -> Sampling:
    return msgspec.json.decode(text, type=Sampling)
