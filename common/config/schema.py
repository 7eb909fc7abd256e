"""A model's configuration: as given (`ModelSpec`), and as resolved (`ModelConfig`)."""

import os
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct
from msgspec.structs import fields, replace

from ..gguf.projector import Projector
from ..json_types import is_dict
from ..limits import Limits

Task = Literal["generate", "embed", "rerank", "classify_tokens", "encode_images"]
PoolingMode = Literal["mean", "cls", "last", "max", "other"]
Count = Annotated[int, Meta(ge=1)]
Positive = Annotated[float, Meta(gt=0, le=1e15)]
Natural = Annotated[int, Meta(ge=0, lt=2**31)]
TokenIds = tuple[Natural, ...]
Word = Annotated[TokenIds, Meta(min_length=1)]
ClassPath = Annotated[str, Meta(pattern=r"^(?a:\w+(\.\w+)+)\Z")]

ALL_ADAPTERS = "*"
"""The adapter name that stands for all of a model's LoRA adapters, summed."""


class LoraAdapter(Struct, frozen=True):
    name: str
    path: str
    scale: float = 1.0


class ModelSpec(Struct, frozen=True, kw_only=True):
    """A model as the user described it, in LoadModel, a YAML file or on the command line."""

    model: str
    """A folder, a GGUF file or a hub id; also the model's identity."""
    model_file: str = ""
    """Where LocalAI would keep the model; used if it exists."""
    models_dir: str = ""
    """The folder that relative paths start from."""
    name: str = ""
    """What HTTP and router clients call the model; `model` if empty."""
    type: str = ""
    context_size: int = 0
    adapters: tuple[LoraAdapter, ...] = ()
    fields: dict[str, Any] = {}
    """The typed fields of `ModelOptions` that were set, under their names in `Settings`."""
    options: tuple[str, ...] = ()
    engine_args: dict[str, Any] = {}
    sampling_defaults: dict[str, Any] = {}
    """A YAML file's `parameters`, by their names in `Sampling`."""
    may_run_code: bool = True
    """False if it came from a caller that the operator has not vouched for."""


class Settings(Struct, frozen=True, kw_only=True):
    """The settings that engines share. Each adapter translates them; None is its default."""

    max_model_len: Count | None = None
    dtype: Literal["float32", "float16", "bfloat16"] | None = None
    gpu_memory_utilization: Annotated[float, Meta(gt=0, le=1)] | None = None
    max_num_seqs: Count | None = None
    enforce_eager: bool | None = None
    enable_prefix_caching: bool | None = None
    enable_chunked_prefill: bool | None = None
    enable_prompt_embeds: bool | None = None
    tensor_parallel_size: Count | None = None
    pipeline_parallel_size: Count | None = None
    data_parallel_size: Count | None = None
    quantization: str | None = None
    load_format: str | None = None
    trust_remote_code: bool = False
    disable_log_stats: bool | None = None
    limit_mm_per_prompt: dict[str, Any] | None = None
    mm_processor_kwargs: dict[str, Any] | None = None
    draft_model: str | None = None
    """For speculative decoding. Once resolved, a local folder."""
    cache_type_k: str | None = None
    cache_type_v: str | None = None
    """Once resolved, the two are equal, and spelt as the engine spells them."""
    # LocalAI's hints to its transformers backend, which only the embedded engine reads.
    main_gpu: str | None = None
    f16: bool = False
    threads: Count | None = None

    @property
    def media_limits(self) -> dict[str, int]:
        """The most items of each modality in a request, however `limit_mm_per_prompt` spells it."""
        limits = (self.limit_mm_per_prompt or {}).items()
        counts = {name: limit.get("count") if is_dict(limit) else limit for name, limit in limits}
        return {name: count for name, count in counts.items() if count is not None}


class Rope(Struct, frozen=True, kw_only=True):
    """Changes to the checkpoint's rotary position embeddings, with llama.cpp's meanings."""

    rope_scaling: str | dict[str, Any] | None = None
    """`none`, `linear` or `yarn`, or else the whole mapping as config.json would hold it."""
    rope_freq_base: Positive | None = None
    rope_freq_scale: Annotated[float, Meta(ge=1e-6, le=1e6)] | None = None
    """The inverse of the factor by which the window grows."""
    yarn_ext_factor: float | None = None
    yarn_attn_factor: Positive | None = None
    yarn_beta_fast: Positive | None = None
    yarn_beta_slow: Positive | None = None


class Options(Struct, frozen=True, kw_only=True):
    """The options that the core reads itself, so they work alike on every engine."""

    task: Task | None = None
    revision: str | None = None
    tokenizer: str | None = None
    mmproj: str | None = None
    """The file with a GGUF model's vision tower."""
    chat_template: str | None = None
    """A Jinja template, or the path of a file that holds one."""
    tool_format: str | None = None
    reasoning_format: str | None = None
    tool_parser: str | None = None
    reasoning_parser: str | None = None
    pooling: Literal["none", "mean", "cls", "last"] | None = None
    normalize: bool | None = None
    """Whether a pooled embedding has unit length. None leaves that to the checkpoint."""
    max_new_tokens: Count | None = None
    drop_seeds: bool = False
    sampling_defaults: bool = True
    """Whether the YAML's and the checkpoint's sampling settings fill an HTTP request's gaps."""
    model_aliases: str | None = None
    """Other names that HTTP clients may call the model, with spaces between; `*` is a wildcard."""
    stall_timeout: Annotated[float, Meta(gt=0)] = 600.0
    # For `serve --encoder`; docs/encoder.md describes them.
    encoder_destinations: str = "caller,loopback"
    encoder_image_sources: str = ""
    encoder_expiry: Annotated[float, Meta(gt=0, le=86400)] = 60.0
    encoder_send_timeout: Annotated[float, Meta(gt=0, le=86400)] = 10.0
    encoder_batch_size: Count = 8
    encoder_cache_bytes: Annotated[int, Meta(ge=0)] = 1 << 30
    encoder_unclaimed_bytes: Count = 1 << 30
    encoder_header_class: ClassPath = "sglang.srt.disaggregation.encoder.receiver.EmbeddingData"
    encoder_modality_class: ClassPath = "sglang.srt.multimodal.modality.Modality"

    @property
    def template_file(self) -> str | None:
        template = self.chat_template
        return None if template is None or "{{" in template or "{%" in template else template


class Wrapping(Struct, frozen=True, kw_only=True):
    """How a text to embed, or a pair to rank, is put through the chat template."""

    is_required: bool = False
    """If not, a checkpoint without a template reads its texts bare."""
    is_structured: bool = False
    """Whether a message's content is a list of parts."""
    variables: dict[str, Any] = {}
    template: str | None = None
    """One that takes the place of the checkpoint's chat template."""


class Pooling(Struct, frozen=True, kw_only=True):
    """How the checkpoint's sentence-transformers pipeline prepares input and pools the output."""

    mode: PoolingMode = "mean"
    normalize: bool = False
    other_modules: tuple[str, ...] = ()
    """What its pipeline has besides these two, such as `Dense`."""
    answers: tuple[int | str, ...] = ()
    """A decoder may rank by the logit of a next token, less that of a second: yes and no."""
    max_length: int | None = None
    truncation_side: Literal["left", "right"] | None = None
    """Both overrule the tokenizer's."""
    wrapping: Wrapping | None = None
    prompt: str = ""
    """Text that is put before each input, or before the query of each pair."""
    lower_case: bool = False
    truncate_dim: int | None = None
    activation: str | None = None
    """The class that a cross-encoder applies to its logit, as a dotted path."""

    @property
    def is_plain(self) -> bool:
        """Whether it needs none of sentence-transformers' own code."""
        return self.mode != "other" and not self.other_modules


class GenerationRules(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """What a checkpoint asks of every output. Names and meanings are `GenerationConfig`'s."""

    eos_token_id: TokenIds = ()
    suppress_tokens: TokenIds = ()
    begin_suppress_tokens: TokenIds = ()
    bad_words_ids: tuple[Word, ...] = ()
    sequence_bias: tuple[tuple[Word, float], ...] = ()
    no_repeat_ngram_size: Natural = 0
    encoder_no_repeat_ngram_size: Natural = 0
    encoder_repetition_penalty: Positive = 1.0
    min_length: Natural = 0
    min_new_tokens: Natural = 0
    exponential_decay_length_penalty: tuple[int, Positive] | None = None
    forced_bos_token_id: Natural | None = None
    forced_eos_token_id: TokenIds = ()
    stop_strings: tuple[str, ...] = ()

    @property
    def in_force(self) -> list[str]:
        """The rules that an engine has to apply. The core sees to the stop strings."""
        return [
            field.name
            for field in fields(self)
            if getattr(self, field.name) != field.default
            and field.name not in ("eos_token_id", "stop_strings")
        ]


class Checkpoint(Struct, frozen=True, kw_only=True):
    path: str
    """A local folder, or a GGUF file."""
    hf_config: dict[str, Any]
    task: Task
    window: int | None
    """The longest sequence that the checkpoint declares."""
    eos_token_ids: tuple[int, ...]
    pooling: Pooling
    generation_config: dict[str, Any] = {}
    is_config_edited: bool = False
    """Whether `hf_config` differs from the file in `path`."""
    projector: Projector | None = None

    @property
    def text_config(self) -> dict[str, Any]:
        return merge_text_config(self.hf_config)

    @property
    def is_gguf(self) -> bool:
        return os.path.isfile(self.path)

    @property
    def text_section(self) -> dict[str, Any]:
        """The part of config.json that describes the language model."""
        return self.hf_config[key] if (key := _text_key(self.hf_config)) else self.hf_config

    def with_text_section(self, section: dict[str, Any]) -> "Checkpoint":
        config = self.hf_config | {key: section} if (key := _text_key(self.hf_config)) else section
        return replace(self, hf_config=config, is_config_edited=True)


def merge_text_config(hf_config: dict[str, Any]) -> dict[str, Any]:
    """The language model's settings, over the checkpoint's."""
    return hf_config | hf_config[key] if (key := _text_key(hf_config)) else hf_config


def _text_key(hf_config: dict[str, Any]) -> str | None:
    """A multimodal checkpoint nests the language model's settings, under one of two keys."""
    return next((key for key in ("text_config", "llm_config") if hf_config.get(key)), None)


class Reporting(Struct, frozen=True, kw_only=True):
    """What the server's listeners ask of an engine. No model's settings can turn these on."""

    usage: bool = False
    cache_events: bool = False
    """They hold the token ids of every caller's prompts."""


class ModelConfig(Struct, frozen=True, kw_only=True):
    engine: str
    identity: str
    name: str
    checkpoint: Checkpoint
    tokenizer_path: str
    settings: Settings = Settings()
    options: Options = Options()
    limits: Limits = Limits()
    sampling_defaults: dict[str, Any] = {}
    """The checkpoint's sampling defaults, overridden by the YAML's. Empty if turned off."""
    generation_rules: GenerationRules = GenerationRules()
    """Also empty if the sampling defaults are turned off."""
    adapters: tuple[LoraAdapter, ...] = ()
    engine_args: dict[str, Any] = {}
    """The engine-specific arguments. An adapter reads them through `select_engine_args`."""
    optional_args: frozenset[str] = frozenset()
    """The keys of `engine_args` that came as `key:value` options.

    LocalAI keeps options of its own in that list, so an unknown one only warns.
    """
    scratch_dir: str = ""
    """A folder for the engine's files, removed when its process ends."""
    reporting: Reporting = Reporting()

    @property
    def default_adapter(self) -> str | None:
        """What a request that names no adapter gets."""
        if len(self.adapters) > 1:
            return ALL_ADAPTERS
        return self.adapters[0].name if self.adapters else None
