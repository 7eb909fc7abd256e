"""Runs a checkpoint's forward pass, and then its classification head or its pooling."""

from pathlib import Path
from typing import Any

import torch
import transformers
from torch import nn
from transformers import PreTrainedModel

from ....common.config.checkpoint import read_json
from ....common.config.schema import ModelConfig
from ....common.engine import Feature, PoolRequest
from ....common.engine.tensor import Tensor
from ....common.errors import LoadError
from ...shared.lora import read_factors
from ...shared.pooling import pool_states
from ...shared.tensors import from_torch
from ..load.model import Complete, load_model
from .batching import FatalError

# These mix neighbouring positions whatever the attention mask says, so padding would leak in.
UNMASKED_MODELS = ("fnet", "convbert", "funnel", "mobilebert", "nystromformer", "yoso", "canine")


class PoolingModel:
    def __init__(self, config: ModelConfig) -> None:
        task = config.checkpoint.task
        self._pooling = config.checkpoint.pooling
        has_pipeline = _has_pipeline(config)
        self.hf = load_model(Complete(pooling_class(config)), config)
        _merge_adapters(self.hf, config)
        self._pipeline = _Pipeline(config, self.hf.device) if has_pipeline else None
        hf_config = self.hf.config.get_text_config()
        hf_config.use_cache = False
        pad_token_id = getattr(hf_config, "pad_token_id", None)
        self._pad_token_id = max(pad_token_id or 0, 0)
        # A decoder that classifies looks for its last token by the padding id.
        needs_pad_id = task == "rerank" and pad_token_id != self._pad_token_id
        self.can_pad = not needs_pad_id and hf_config.model_type not in UNMASKED_MODELS

    @torch.inference_mode()
    def forward(self, requests: list[PoolRequest]) -> list[Tensor]:
        try:
            return [from_torch(result) for result in self._compute(requests)]
        except Exception:
            _check_device(self.hf.device)
            raise

    def _compute(self, requests: list[PoolRequest]) -> list[torch.Tensor]:
        inputs = {
            "input_ids": self._pad([r.token_ids for r in requests], self._pad_token_id),
            "attention_mask": self._pad([[1] * len(r.token_ids) for r in requests], 0),
        }
        if any(request.segment_ids for request in requests):
            segments = [r.segment_ids or [0] * len(r.token_ids) for r in requests]
            inputs["token_type_ids"] = self._pad(segments, 0)
        outputs = self.hf(**inputs)[0].float()  # Logits, or with no head the last hidden states.
        pooled = self._pipeline(outputs, inputs) if self._pipeline else None
        results = []
        for row, request in enumerate(requests):
            if request.output in (Feature.EMBED_TOKENS, Feature.CLASSIFY_TOKENS):
                results.append(outputs[row, : len(request.token_ids)])
            elif pooled is not None:
                results.append(pooled[row].reshape(-1))
            elif request.output == Feature.EMBED:
                results.append(pool_states(outputs[row, : len(request.token_ids)], self._pooling))
            else:
                results.append(outputs[row])
        return results

    def _pad(self, rows: list[list[int]], value: int) -> torch.Tensor:
        width = max(map(len, rows))
        padded = [row + [value] * (width - len(row)) for row in rows]
        return torch.tensor(padded, device=self.hf.device)


class _Pipeline:
    """The checkpoint's sentence-transformers modules that follow the model, in float32."""

    def __init__(self, config: ModelConfig, device: torch.device) -> None:
        # Importing it takes seconds, which most checkpoints can do without.
        from sentence_transformers.util.misc import import_module_class

        checkpoint, trust = config.checkpoint, config.settings.trust_remote_code
        self._output = "scores" if checkpoint.task == "rerank" else "sentence_embedding"
        self._prompt_length = _prompt_length(config)
        self._modules: list[Any] = []
        for entry in read_json(Path(checkpoint.path, "modules.json"))[1:]:
            try:
                kind: Any = import_module_class(
                    entry["type"], checkpoint.path, trust_remote_code=trust
                )
                module = kind.load(checkpoint.path, entry["path"], trust_remote_code=trust)
            except (ImportError, OSError, TypeError, ValueError) as error:
                raise LoadError(f"cannot load the module {entry['type']}: {error}") from error
            if kind.__name__ == "Pooling" and config.options.pooling not in (None, "none"):
                mode = config.options.pooling
                module.pooling_mode = "lasttoken" if mode == "last" else mode
            self._modules.append(module.to(device, torch.float32).eval())

    def __call__(self, states: torch.Tensor, inputs: dict[str, torch.Tensor]) -> torch.Tensor:
        features = inputs | {"token_embeddings": states, "prompt_length": self._prompt_length}
        for module in self._modules:
            features = module(features)
        return features[self._output]  # pyright: ignore[reportReturnType]


def _has_pipeline(config: ModelConfig) -> bool:
    """Whether sentence-transformers' own modules must follow the model."""
    task, pooling = config.checkpoint.task, config.checkpoint.pooling
    return task != "classify_tokens" and (pooling.has_other_modules or pooling.mode == "other")


def pooling_class(config: ModelConfig) -> Any:
    checkpoint = config.checkpoint
    if checkpoint.task == "classify_tokens":
        return transformers.AutoModelForTokenClassification
    if checkpoint.task == "rerank" and not _has_pipeline(config):
        return transformers.AutoModelForSequenceClassification
    if checkpoint.hf_config.get("model_type") in ("t5", "mt5", "umt5"):
        return transformers.AutoModelForTextEncoding
    return transformers.AutoModel


def _prompt_length(config: ModelConfig) -> int:
    """How many tokens lead up to the text, for a pooling that leaves the prompt out."""
    if not (prompt := config.checkpoint.pooling.prompt):
        return 0
    tokenizer: Any = transformers.AutoTokenizer.from_pretrained(
        config.tokenizer_path, trust_remote_code=config.settings.trust_remote_code
    )
    token_ids = tokenizer.encode(prompt.lower() if config.checkpoint.pooling.lower_case else prompt)
    return len(token_ids) - (token_ids[-1] in tokenizer.all_special_ids)


def _merge_adapters(model: PreTrainedModel, config: ModelConfig) -> None:
    """Pooling requests cannot choose an adapter, so all of them go into the weights."""
    layers = dict(model.named_modules())
    for adapter in config.adapters:
        for path, (a, b) in read_factors(adapter).items():
            # An adapter may have been trained on the model with a head around it.
            layer = layers.get(path) or layers.get(path.removeprefix(f"{model.base_model_prefix}."))
            if type(layer) is not nn.Linear or layer.weight.shape != (len(b), a.shape[1]):
                raise LoadError(
                    f"adapter {adapter.name!r} changes {path}, and the model has no plain linear "
                    "layer of that name and shape; use its own base model, without quantization"
                )
            layer.weight.add_((b @ a).to(layer.weight.device))


def _check_device(device: torch.device) -> None:
    """After a fault in a kernel, CUDA refuses all further work."""
    if device.type == "cuda":
        try:
            torch.cuda.synchronize(device)
        except RuntimeError as error:
            raise FatalError(f"{device} is unusable: {error}") from error
