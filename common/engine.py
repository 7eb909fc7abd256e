"""The seam between the core and an engine: token ids in, token ids out.

These structs cross a process boundary, so they hold plain data. The core has validated every id,
range and feature in a request before an engine sees it.
"""

import asyncio
from collections.abc import AsyncGenerator
from enum import StrEnum
from typing import Literal

from msgspec import Struct

from .errors import Unsupported
from .tensor import Tensor
from .vision import EncodeRequest, ImageEmbedding, RemoteWrite

FinishReason = Literal["stop", "length"]
Modality = Literal["image", "video", "audio"]


class Feature(StrEnum):
    """What an engine may offer. Each value completes the sentence "... does not support"."""

    GENERATE = "text generation"
    MIN_P = "min_p"
    TYPICAL_P = "typical_p"
    REPETITION_WINDOW = "repeat_last_n"
    LOGIT_BIAS = "logit_bias"
    MIN_TOKENS = "min_tokens"
    BANNED_SEQUENCES = "bad words of several tokens"
    PROMPT_LOGPROBS = "prompt logprobs"
    GRAMMAR = "constrained decoding"
    INPUT_EMBEDDINGS = "input embeddings"
    DISAGGREGATION = "disaggregated_params"
    IMAGE = "image input"
    VIDEO = "video input"
    AUDIO = "audio input"
    EMBED = "embeddings"
    EMBED_TOKENS = "per-token embeddings"
    RERANK = "reranking"
    CLASSIFY_TOKENS = "token classification"
    ENCODE_IMAGES = "encoding images for another server"
    MOONCAKE = "Mooncake transfers"


class EngineInfo(Struct, frozen=True, kw_only=True):
    version: str
    features: frozenset[Feature]
    context_length: int
    """The most tokens, prompt and output together, that one request can hold."""
    vocab_size: int
    hidden_size: int
    device: str
    dtype: str
    memory: dict[str, int] = {}
    """Bytes by use ("weights", "kv_cache"), as far as the engine knows them."""


class Sampling(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """Every default is neutral.

    The order is bias, penalties, grammar, temperature, top-k, top-p, min-p, typical-p.
    """

    max_tokens: int | None = None
    """None runs to the end of the context. The engine clamps either to what the prompt leaves."""
    min_tokens: int = 0
    temperature: float = 1.0
    """0 is greedy."""
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    typical_p: float = 1.0
    repetition_penalty: float = 1.0
    """Multiplicative, over the prompt and the output."""
    repetition_window: int = 0
    """How many of the latest tokens the repetition penalty sees; 0 is all."""
    frequency_penalty: float = 0.0
    presence_penalty: float = 0.0
    """Additive, like the frequency penalty, and over the output alone."""
    logit_bias: dict[int, float] = {}
    banned_sequences: tuple[tuple[int, ...], ...] = ()
    seed: int | None = None
    stop_token_ids: tuple[int, ...] = ()
    """The whole set: an engine adds no end-of-sequence id of its own."""
    logprobs: int | None = None
    """How many alternatives to report; 0 reports the chosen token alone."""
    prompt_logprobs: int | None = None
    prompt_logprobs_start: int = 1
    """The first prompt position to score. What lies before it may come from the prefix cache."""


class Media(Struct, frozen=True):
    """A decoded item: uint8 [height, width, 3], uint8 [frames, height, width, 3] or float32 [n]."""

    modality: Modality
    data: Tensor
    digest: str
    """A hash of the content, for cache keys."""
    rate: float = 0.0
    """Frames or samples a second, of `data` as it is."""


class Disaggregation(Struct, frozen=True, kw_only=True):
    """This request's part in TensorRT-LLM's prefill/decode split."""

    request_type: Literal["context_and_generation", "context_only", "generation_only"]
    context_request_id: str = ""
    first_token_ids: tuple[int, ...] = ()
    opaque_state: bytes = b""


class GenerateRequest(Struct, frozen=True, kw_only=True, omit_defaults=True, tag=True):
    token_ids: list[int]
    """With media, one unexpanded placeholder stands for each item. Empty with `embeddings`."""
    sampling: Sampling
    text: str | None = None
    """With media, the prompt that `token_ids` encode, special tokens included."""
    media: tuple[Media, ...] = ()
    embeddings: Tensor | None = None
    """[tokens, hidden size], in place of `token_ids`."""
    grammar: str | None = None
    """In llguidance's Lark dialect."""
    adapter: str | None = None
    """A key of `backends.lora.stage_adapters`; None is the base model."""
    disaggregation: Disaggregation | None = None


class TokenLogprob(Struct, frozen=True, array_like=True, gc=False):
    """The model's own log-probabilities, before bias, penalties, grammar and temperature."""

    token_id: int
    logprob: float
    top: tuple[tuple[int, float], ...] = ()
    """The likeliest ids with their log-probabilities, best first."""


class PromptInfo(Struct, frozen=True, array_like=True, gc=False):
    num_tokens: int
    """After media placeholders were expanded."""
    num_cached_tokens: int = 0
    logprobs: list[TokenLogprob] | None = None
    """One for each position from `prompt_logprobs_start` on."""


class Step(Struct, frozen=True, array_like=True, gc=False):
    """What a request gained since its last step. An empty step only shows that work goes on."""

    token_ids: list[int]
    """A stop token, if one ended the request, is the last of these."""
    logprobs: list[TokenLogprob] | None = None
    prompt: PromptInfo | None = None
    """Set once, no later than the first token."""
    finish_reason: FinishReason | None = None


class PoolRequest(Struct, frozen=True, kw_only=True, omit_defaults=True, tag=True):
    """One forward pass. `output` picks the float32 result:

    EMBED            [dim], pooled and normalised as `ModelConfig.checkpoint.pooling` says
    EMBED_TOKENS     [tokens, dim], the last hidden states as they are
    RERANK           [labels], logits
    CLASSIFY_TOKENS  [tokens, labels], logits
    """

    output: Feature
    token_ids: list[int]
    segment_ids: list[int] | None = None


class Engine:
    """One loaded model. It overrides the methods that `info.features` promise.

    Methods raise only `EnginebayError`s, and concurrent calls are batched by the engine.
    """

    info: EngineInfo

    def generate(self, request: GenerateRequest) -> AsyncGenerator[Step, None]:
        """Yield steps up to one with a finish reason. Closing the generator aborts the request."""
        raise Unsupported(f"this model does not support {Feature.GENERATE}")

    async def pool(self, request: PoolRequest) -> Tensor:
        raise Unsupported(f"this model does not support {request.output}")

    async def encode_images(self, request: EncodeRequest) -> list[ImageEmbedding]:
        """One embedding for each image. The caller batches, and sends one batch at a time."""
        raise Unsupported(f"this model does not support {Feature.ENCODE_IMAGES}")

    async def write_remote(self, request: RemoteWrite) -> None:
        raise Unsupported(f"this model does not support {Feature.MOONCAKE}")

    async def wait_dead(self) -> str:
        """Return the cause once the engine can serve no more requests."""
        return await asyncio.get_running_loop().create_future()

    async def close(self) -> None:
        """Stop threads and children. A server need not call it: it kills the process group."""
