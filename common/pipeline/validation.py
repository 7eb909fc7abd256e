"""Checks a request against the limits and the engine, before any work is spent on it."""

import math
from collections import Counter
from collections.abc import Collection, Iterable

import numpy as np

from ..config.schema import ModelConfig
from ..engine import EngineInfo, Feature, Modality, Sampling
from ..engine.disaggregation import KvTransfer
from ..engine.requests import MEDIA_FEATURES
from ..engine.tensor import Tensor
from ..errors import InvalidRequest, Unsupported
from .request import Request

# Closed ranges. The upper ends keep every product with a logit finite in float32.
RANGES = {
    "max_tokens": (1, math.inf),
    "min_tokens": (0, 2**31),
    "temperature": (0, 1e6),
    "top_k": (0, math.inf),
    "top_p": (0, 1),
    "min_p": (0, 1),
    "typical_p": (0, 1),
    "repetition_penalty": (1e-6, 1e6),
    "repetition_window": (0, 2**31),
    "frequency_penalty": (-1e6, 1e6),
    "presence_penalty": (-1e6, 1e6),
    "seed": (-(2**63), 2**64 - 1),
    "logprobs": (0, math.inf),
    "prompt_logprobs": (0, math.inf),
}
HINTS = {
    Feature.INPUT_EMBEDDINGS: "load the model with enable_prompt_embeds: true",
    Feature.GENERATE: "load a generative model, or set the option task:generate",
    Feature.EMBED: "load an embedding model, or set the option task:embed",
    Feature.RERANK: "load a cross-encoder",
    Feature.CLASSIFY_TOKENS: "load a token classification model",
    Feature.ENCODE_IMAGES: "set the option task:encode_images",
    Feature.MOONCAKE: "use --engine sglang with encoder_transfer_backend: mooncake",
    Feature.KV_TRANSFER: "leave it out, or use --engine vllm with a kv_transfer_config",
    Feature.BOOTSTRAP: "leave them out, or use --engine sglang with a disaggregation_mode",
}


class Validator:
    def __init__(self, config: ModelConfig, info: EngineInfo) -> None:
        self._config = config
        self._limits = config.limits
        self._info = info

    def require(self, feature: Feature, subject: str = "") -> None:
        if feature not in self._info.features:
            hint = HINTS.get(feature, "leave it out, or use another model or engine")
            raise Unsupported(
                f"{subject and subject + ': '}{self._config.name} on {self._config.engine} "
                f"does not support {feature}; {hint}"
            )

    def takes(self, modality: Modality) -> bool:
        features = self._info.features
        is_shown_as_frames = modality == "video" and Feature.IMAGE in features
        is_turned_off = self._config.settings.media_limits.get(modality) == 0
        return (MEDIA_FEATURES[modality] in features or is_shown_as_frames) and not is_turned_off

    def check_token_ids(self, token_ids: Collection[int], field: str) -> None:
        vocab_size = self._info.vocab_size
        for token_id in (min(token_ids, default=0), max(token_ids, default=0)):
            if not 0 <= token_id < vocab_size:
                raise InvalidRequest(
                    f"{field} has the token id {token_id}, outside the vocabulary; "
                    f"use ids from 0 to {vocab_size - 1}"
                )

    def check_request(self, request: Request) -> None:
        self.require(Feature.GENERATE)
        if request.n < 1:
            raise InvalidRequest(f"n must be at least 1, not {request.n}")
        self._limits.check("max_choices", request.n, "choices (n)")
        self._limits.check("max_stop_strings", len(request.stop), "stop strings")
        self._limits.check("max_tools", len(request.tools), "tools")
        if request.constraint:
            size = len(request.constraint.source.encode())
            self._limits.check("max_grammar_bytes", size, "bytes of grammar")
        if request.disaggregation:
            self.require(request.disaggregation.feature)
        if request.n > 1 and isinstance(request.disaggregation, KvTransfer):
            raise InvalidRequest("kv_transfer_params can be used only once; leave it out, or n")
        self._check_media(request)

    def check_sampling(self, sampling: Sampling) -> None:
        for name, (low, high) in RANGES.items():
            value = getattr(sampling, name)
            if value is not None and not low <= value <= high:  # NaN fails this too.
                raise InvalidRequest(f"{name} must be from {low:g} to {high:g}, not {value:g}")
        top = max(sampling.logprobs or 0, sampling.prompt_logprobs or 0)
        self._limits.check("max_top_logprobs", top, "top_logprobs")
        self.check_token_ids(sampling.logit_bias, "logit_bias (LogitBias)")
        if any(map(math.isnan, sampling.logit_bias.values())):
            raise InvalidRequest("logit_bias must hold numbers, not NaN")
        self.check_token_ids(sampling.stop_token_ids, "stop_token_ids")
        for sequence in sampling.banned_sequences:
            self.check_token_ids(sequence, "bad_token_ids")

    def check_features(self, sampling: Sampling) -> None:
        for feature in _features_used(sampling):
            self.require(feature)

    def check_embeddings(self, embeddings: Tensor) -> None:
        self.require(Feature.INPUT_EMBEDDINGS)
        shape, width = list(embeddings.shape), self._info.hidden_size
        if len(shape) != 2 or shape[0] < 1 or shape[1] != width:
            raise InvalidRequest(f"input embeddings must have shape [tokens, {width}], not {shape}")
        if embeddings.dtype == "uint8":
            raise InvalidRequest("input embeddings must have dtype float32, float16 or bfloat16")
        if not np.isfinite(embeddings.to_numpy()).all():
            raise InvalidRequest("input embeddings must be finite, but hold NaN or infinity")

    def _check_media(self, request: Request) -> None:
        self._limits.check("max_media_items", len(request.media), "media items")
        per_prompt = self._config.settings.media_limits
        counts = Counter[str]()
        for item in request.media:
            counts[item.modality] += 1
            limit = per_prompt.get(item.modality)
            if limit is not None and counts[item.modality] > limit:
                raise InvalidRequest(
                    f"{item.label} is over the limit of {limit} {item.modality} items; "
                    "send fewer, or raise limit_mm_per_prompt"
                )
            if not self.takes(item.modality):
                self.require(MEDIA_FEATURES[item.modality], item.label)


def _features_used(sampling: Sampling) -> Iterable[Feature]:
    uses = {
        Feature.MIN_P: sampling.min_p > 0,
        Feature.TYPICAL_P: sampling.typical_p < 1,
        Feature.REPETITION_WINDOW: sampling.repetition_window > 0,
        Feature.LOGIT_BIAS: bool(sampling.logit_bias),
        Feature.MIN_TOKENS: sampling.min_tokens > 0,
        Feature.BANNED_SEQUENCES: bool(sampling.banned_sequences),
        Feature.PROMPT_LOGPROBS: sampling.prompt_logprobs is not None,
    }
    return (feature for feature, is_used in uses.items() if is_used)
