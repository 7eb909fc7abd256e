"""What an engine says of itself once it has loaded."""

from enum import StrEnum

from msgspec import Struct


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
    KV_TRANSFER = "kv_transfer_params"
    BOOTSTRAP = "bootstrap_host, bootstrap_port and bootstrap_room"
    IMAGE = "image input"
    VIDEO = "video input"
    AUDIO = "audio input"
    EMBED = "embeddings"
    EMBED_TOKENS = "per-token embeddings"
    RERANK = "reranking"
    CLASSIFY_TOKENS = "token classification"
    ENCODE_IMAGES = "encoding images for another server"
    MOONCAKE = "Mooncake transfers"
    CACHE_EVENTS = "KV cache events"


class EngineInfo(Struct, frozen=True, kw_only=True):
    version: str
    features: frozenset[Feature]
    context_length: int
    """The most tokens, prompt and output together, that one request can hold."""
    max_output_tokens: int | None = None
    """Set for an encoder-decoder model, whose `context_length` then limits the prompt alone."""
    vocab_size: int
    hidden_size: int
    runtime: str | None = None
    """How the model runs, on an engine that has several ways."""
    device: str
    dtype: str
    memory: dict[str, int] = {}
    """Bytes by use ("weights", "kv_cache"), as far as the engine knows them."""

    @property
    def is_encoder_decoder(self) -> bool:
        return self.max_output_tokens is not None
