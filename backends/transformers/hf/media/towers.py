"""Runs a model's towers, the encoders of its media, apart from its language model.

Each family has its own way from a processor's output to embeddings, and only its `forward` knows
it. So that runs, on a copy of the model which has the real towers and no language model.
"""

import copy
from contextlib import nullcontext
from functools import cached_property
from typing import Any, NoReturn

import torch
from torch import nn
from transformers import AttentionMaskInterface, PreTrainedModel

from .....common.lanes import check_cancelled
from ...batch.media import Encoding, MediaItem
from .. import private
from ..lora import LoraAdapters
from ..runner import to_model

MASK_RULES = "enginebay_mask_rules"
"""With this as its attention, a model gives the rule for each mask instead of a tensor."""

AttentionMaskInterface.register(MASK_RULES, lambda *, mask_function, **_: mask_function)


def media_positions(model: PreTrainedModel, token_ids: list[int]) -> list[int]:
    """Where the model puts its towers' output in place of embeddings."""
    marks = {
        getattr(model.config, f"{modality}_token_id", None)
        for modality in ("image", "video", "audio")
    }
    return [position for position, token in enumerate(token_ids) if token in marks]


class Towers:
    def __init__(self, model: PreTrainedModel, adapters: LoraAdapters | None) -> None:
        self._model = model
        self._adapters = adapters

    @cached_property
    def shell(self) -> Any:
        """The copy. Its masks are rules, and its decoder raises `_DecoderReached`."""
        model = self._model
        with torch.device("meta"):
            shell = type(model)(copy.deepcopy(model.config)).eval()
        private.set_attention(shell.config.get_text_config(), MASK_RULES)
        # Every weight is a view of one zero, so that embeddings can be looked up for no memory.
        zero = torch.zeros((), dtype=model.dtype, device=model.device)
        for module in shell.modules():
            for name, weight in list(module.named_parameters(recurse=False)):
                setattr(module, name, nn.Parameter(zero.expand(weight.shape), False))
            for name, buffer in list(module.named_buffers(recurse=False)):
                setattr(module, name, zero.expand(buffer.shape))
        for path in tower_parts(shell):
            parent, _, name = path.rpartition(".")
            setattr(shell.get_submodule(parent), name, getattr(model.get_submodule(parent), name))
        for module in shell.modules():
            module.register_forward_pre_hook(lambda *_: check_cancelled())
        shell.get_decoder().register_forward_pre_hook(_stop, with_kwargs=True)
        return shell

    @torch.inference_mode()
    def encode(self, item: MediaItem, adapter: str | None) -> Encoding:
        shell = self.shell
        try:
            with self._adapters.only(adapter) if self._adapters else nullcontext():
                shell(**to_model(shell, item), use_cache=False)
        except _DecoderReached as reached:
            (given,) = reached.args
            positions = media_positions(shell, item.tensors["input_ids"][0].tolist())
            inputs = given["inputs_embeds"][0, positions]
            deeper = (each.to(inputs) for each in given.get("deepstack_visual_embeds") or ())
            return torch.stack([inputs, *deeper]).float().cpu().numpy()
        raise RuntimeError("the model did not call its decoder")


def tower_parts(model: PreTrainedModel) -> list[str]:
    """The paths of the modules and weights that lie beside the language model."""
    decoder, head = model.get_decoder(), model.get_output_embeddings()
    parts: list[str] = []
    for path, module in model.named_modules():
        if module is not decoder and decoder in module.modules():
            names = [
                name
                for name, child in module.named_children()
                if child is not head and decoder not in child.modules()
            ]
            names += dict(module.named_parameters(recurse=False))
            names += dict(module.named_buffers(recurse=False))
            parts += (f"{path}.{name}".lstrip(".") for name in names)
    return parts


class _DecoderReached(Exception):
    """Carries the decoder's arguments out of a forward pass that can go no further."""


def _stop(_: nn.Module, __: Any, kwargs: dict[str, Any]) -> NoReturn:
    raise _DecoderReached(kwargs)
