# pyright: reportMissingImports=false
"""Input embeddings are treated as tokens, by writing them into the embedding layer's output.

SGLang hands the whole batch to the model as `input_embeds`, which some models ignore and others
(Granite) fail to scale.
"""

from collections.abc import Callable
from typing import Any

import torch
from sglang.srt.model_executor.model_runner import ModelRunner

from .hooks import around


def install() -> None:
    around(ModelRunner, "_extend_forward_kwargs")(_forward_kwargs)


def _forward_kwargs(
    build: Callable[..., dict[str, Any]],
    self: ModelRunner,
    forward_batch: Any,
    *args: Any,
    **kwargs: Any,
) -> dict[str, Any]:
    forward_kwargs = build(self, forward_batch, *args, **kwargs)
    if forward_batch.replace_embeds is None:
        return forward_kwargs
    del forward_kwargs["input_embeds"]

    def overwrite(_layer: torch.nn.Module, _inputs: Any, output: torch.Tensor) -> None:
        hook.remove()
        output[forward_batch.replace_positions] = forward_batch.replace_embeds.to(output.dtype)

    hook = self.model.get_input_embeddings().register_forward_hook(overwrite)
    return forward_kwargs
