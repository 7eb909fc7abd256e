"""Runs a checkpoint's forward pass, and then its classification head or its pooling."""

from pathlib import Path
from typing import Any

import torch
import transformers
from torch import nn
from transformers import PreTrainedModel

from ....common.config.json_files import read_json
from ....common.config.schema import ModelConfig
from ....common.engine import Feature, PoolRequest
from ....common.engine.tensor import Tensor
from ....common.errors import LoadError
from ....common.text.tokenizer import Tokenizer
from ...shared.lora import read_factors
from ...shared.pooling import answer_ids, answer_score, pool_states
from ...shared.tensors import dtype_name, from_torch
from ..batch.pooler import FatalError, Pooler
from ..loop.arguments import Arguments
from .model import Complete, load_model

# These mix neighbouring positions whatever the attention mask says, so padding would leak in.
UNMASKED_MODELS = ("fnet", "convbert", "funnel", "mobilebert", "nystromformer", "yoso", "canine")
# A CPU gains nothing from more, and a newcomer would wait longer for the pass under way.
HOST_BATCH_TOKENS = 2048
DEVICE_BATCH_TOKENS = 16384
MAX_NUM_SEQS = 256


class TorchPooler(Pooler):
    runtime = "padded"

    def __init__(self, config: ModelConfig, arguments: Arguments) -> None:
        task = config.checkpoint.task
        self._pooling = config.checkpoint.pooling
        self.hf = load_model(Complete(pooling_class(config)), config)
        _merge_adapters(self.hf, config)
        self._pipeline = _Pipeline(config, self.hf.device) if not self._pooling.is_plain else None
        self._answers = answer_ids(config)
        hf_config = self.hf.config.get_text_config()
        hf_config.use_cache = False
        pad_token_id = getattr(hf_config, "pad_token_id", None)
        self._pad_token_id = max(pad_token_id or 0, 0)
        # A decoder that classifies looks for its last token by the padding id.
        needs_pad_id = task == "rerank" and not self._answers and pad_token_id != self._pad_token_id
        is_masked = hf_config.model_type not in UNMASKED_MODELS
        can_pad = is_masked and not needs_pad_id and "CNN" not in self._pooling.other_modules
        self.max_rows = (config.settings.max_num_seqs or MAX_NUM_SEQS) if can_pad else 1
        default = HOST_BATCH_TOKENS if self.hf.device.type == "cpu" else DEVICE_BATCH_TOKENS
        self.max_tokens = arguments.max_num_batched_tokens or default
        self.device_name, self.dtype_name = str(self.hf.device), dtype_name(self.hf.dtype)
        self.vocab_size, self.hidden_size = hf_config.vocab_size, hf_config.hidden_size
        self.weight_bytes = self.hf.get_memory_footprint()
        if self._pipeline:
            self._try_pipeline(config)

    def _try_pipeline(self, config: ModelConfig) -> None:
        try:
            self.forward([PoolRequest(output=Feature.EMBED, token_ids=[0, 0])])
        except Exception as error:  # A module can raise anything.
            names = " and ".join(self._pooling.other_modules) or "Pooling"
            raise LoadError(f"{config.name} cannot run its modules {names}: {error!r}") from error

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
        if self._answers:
            return self._score(inputs, [len(request.token_ids) for request in requests])
        found = self.hf(**inputs)
        outputs = found[0].float()  # Logits, or with no head the last hidden states.
        pooled = self._pipeline(outputs, found, inputs) if self._pipeline else None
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

    def _score(self, inputs: dict[str, torch.Tensor], lengths: list[int]) -> list[torch.Tensor]:
        ends = sorted(set(lengths))
        kept = torch.tensor(ends, device=self.hf.device) - 1
        logits = self.hf(**inputs, logits_to_keep=kept).logits[..., self._answers].float()
        return [answer_score(logits[row, ends.index(end)]) for row, end in enumerate(lengths)]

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

    def __call__(self, states: torch.Tensor, found: Any, inputs: dict[str, Any]) -> torch.Tensor:
        features = inputs | {"token_embeddings": states, "prompt_length": self._prompt_length}
        if layers := found.get("hidden_states"):
            features["all_layer_embeddings"] = [layer.float() for layer in layers]
        for module in self._modules:
            features = module(features)
        return features[self._output]


def pooling_class(config: ModelConfig) -> Any:
    checkpoint = config.checkpoint
    if checkpoint.task == "classify_tokens":
        return transformers.AutoModelForTokenClassification
    if checkpoint.pooling.answers:
        return transformers.AutoModelForCausalLM
    if checkpoint.task == "rerank" and checkpoint.pooling.is_plain:
        return transformers.AutoModelForSequenceClassification
    if checkpoint.hf_config.get("model_type") in ("t5", "mt5", "umt5"):
        return transformers.AutoModelForTextEncoding
    return transformers.AutoModel


def _prompt_length(config: ModelConfig) -> int:
    """How many tokens lead up to the text, for a pooling that leaves the prompt out."""
    if not (prompt := config.checkpoint.pooling.prompt) or config.checkpoint.pooling.wrapping:
        return 0
    tokenizer: Any = Tokenizer.for_model(config).hf
    token_ids = tokenizer.encode(prompt.lower() if config.checkpoint.pooling.lower_case else prompt)
    return len(token_ids) - (token_ids[-1] in tokenizer.all_special_ids)


def _merge_adapters(model: PreTrainedModel, config: ModelConfig) -> None:
    """Pooling requests cannot choose an adapter, so all of them go into the weights."""
    layers = dict(model.named_modules())
    for adapter in config.adapters:
        for path, (a, b) in read_factors(adapter, Path(config.checkpoint.path)).items():
            # An adapter may have been trained on the model with a head around it.
            layer = layers.get(path) or layers.get(path.removeprefix(f"{model.base_model_prefix}."))
            if type(layer) is not nn.Linear or layer.weight.shape != (len(b), a.shape[1]):
                raise LoadError(
                    f"adapter {adapter.name!r} changes {path}, and the model has no plain linear "
                    "layer of that name and shape; use its own base model, without quantization"
                )
            layer.weight.add_(torch.from_numpy(b @ a).to(layer.weight.device))


def _check_device(device: torch.device) -> None:
    """After a fault in a kernel, CUDA refuses all further work."""
    if device.type == "cuda":
        try:
            torch.cuda.synchronize(device)
        except RuntimeError as error:
            raise FatalError(f"{device} is unusable: {error}") from error
