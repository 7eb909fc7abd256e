"""The JSON bodies that the routes take. Null is the same as leaving a field out."""

from typing import Annotated, Any, ClassVar, Literal, Self

import msgspec
from msgspec import Meta, Struct

from ...common.config.engine_args import did_you_mean
from ...common.errors import InvalidRequest, Unsupported
from ...common.limits import Limits
from ...common.text.json_input import read_json

Int64 = Annotated[int, Meta(ge=-(2**63), le=2**63 - 1)]

# These label a request for OpenAI's accounting, and cannot change an answer.
LABELS = frozenset({"user", "metadata", "safety_identifier", "prompt_cache_key"})


class Body(Struct, kw_only=True):
    unsupported: ClassVar[dict[str, tuple[Any, ...]]] = {}
    """OpenAI's fields that we lack, each with the values that ask for nothing."""

    model: str = ""

    @classmethod
    def read(cls, data: bytes, limits: Limits) -> Self:
        fields = read_json(data, "the body", limits, dict[str, Any])
        fields = {name: value for name, value in fields.items() if value is not None}
        for name, value in fields.items():
            if name in cls.unsupported:
                if value not in cls.unsupported[name]:
                    raise Unsupported(f"{name} is not supported; leave it out")
            elif name not in cls.__struct_fields__ and name not in LABELS:
                hint = did_you_mean(name[:100], cls.__struct_fields__) or "; leave it out"
                raise InvalidRequest(f"{name[:100]!r} is not a field of this route{hint}")
        try:
            return msgspec.convert(fields, cls, str_keys=True)
        except msgspec.ValidationError as error:
            raise InvalidRequest(f"the body has the wrong form: {str(error)[:500]}") from None


class StreamOptions(Struct):
    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None


class GenerationBody(Body, kw_only=True):
    stream: bool = False
    stream_options: StreamOptions = msgspec.field(default_factory=StreamOptions)
    n: Annotated[int, Meta(ge=1)] = 1
    max_tokens: Int64 | None = None
    temperature: float = 1.0
    top_p: float = 1.0
    frequency_penalty: float = 0.0
    presence_penalty: float = 0.0
    logit_bias: dict[int, float] = {}
    seed: Int64 | None = None
    stop: str | list[str] = []
    response_format: dict[str, Any] | None = None
    # Not OpenAI's, but spelled as vLLM, SGLang and llama.cpp spell them.
    top_k: Int64 = 0
    min_p: float = 0.0
    typical_p: float = 1.0
    repetition_penalty: float = 1.0
    min_tokens: Int64 = 0
    ignore_eos: bool = False
    stop_token_ids: tuple[int, ...] = ()
    include_stop_str_in_output: bool = False
    grammar: str = ""
    regex: str = ""


class MessageBody(Struct):
    """Other keys pass, since clients send back the whole message that they were given."""

    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | list[dict[str, Any]] | None = None
    name: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None
    refusal: str | None = None
    tool_calls: Any = None
    tool_call_id: str | None = None
    function_call: Any = None
    audio: Any = None


class ChatBody(GenerationBody, kw_only=True):
    unsupported: ClassVar[dict[str, tuple[Any, ...]]] = {
        "audio": (),
        "function_call": ("none", "auto"),
        "functions": ([],),
        "modalities": (["text"],),
        "moderation": (),
        "prediction": (),
        "prompt_cache_options": (),
        "prompt_cache_retention": ("in_memory", "in-memory"),
        "service_tier": ("auto", "default"),
        "store": (False,),
        "verbosity": ("medium",),
        "web_search_options": (),
    }

    messages: list[MessageBody]
    max_completion_tokens: Int64 | None = None
    logprobs: bool = False
    top_logprobs: Int64 = 0
    tools: Any = None
    tool_choice: str | dict[str, Any] = "auto"
    parallel_tool_calls: bool = True
    reasoning_effort: str = ""
    chat_template_kwargs: dict[str, Any] = {}


class EmbeddingsInput(Struct, forbid_unknown_fields=True):
    dtype: str
    shape: tuple[Int64, Int64]
    data: bytes
    """Base64 in the JSON."""


class TextBody(GenerationBody, kw_only=True):
    unsupported: ClassVar[dict[str, tuple[Any, ...]]] = {
        "best_of": (1,),
        "echo": (False,),
        "suffix": ("",),
    }

    prompt: str | list[str | int | list[int]] = ""
    prompt_embeds: EmbeddingsInput | None = None
    max_tokens: Int64 | None = 16
    logprobs: Int64 | None = None


class EmbeddingsBody(Body, kw_only=True):
    input: str | list[str | int | list[int]]
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: int | None = None


class Document(Struct):
    text: str


class RerankBody(Body, kw_only=True):
    query: str
    documents: list[str | Document]
    top_n: Annotated[int, Meta(ge=0)] = 0
    return_documents: bool = True
