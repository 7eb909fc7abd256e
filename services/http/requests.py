"""Bodies to the core's `Request`s."""

from typing import Any, cast

import msgspec

from ...common.chat.messages import Chat, MediaSlot, Message, read_past_calls, read_tools
from ...common.config.schema import ModelConfig
from ...common.constraints import Constraint, ToolChoice
from ...common.engine import Modality, Sampling
from ...common.engine.tensor import Tensor
from ...common.errors import InvalidRequest, Unsupported, WrongModel
from ...common.pipeline.request import BASE_MODEL, InlineMedia, Request
from .bodies import ChatBody, GenerationBody, MessageBody, TextBody

URL_PARTS: dict[str, Modality] = {"image_url": "image", "video_url": "video", "audio_url": "audio"}


def served_names(config: ModelConfig) -> list[str]:
    """The model as it was configured; then, with LoRA, each adapter alone and none of them."""
    adapters = [adapter.name for adapter in config.adapters]
    return [config.name, *adapters, *([BASE_MODEL] if adapters else [])]


def choose_adapter(name: str, config: ModelConfig) -> str | None:
    if name in ("", config.name, config.identity):
        return None
    if name not in (names := served_names(config)):
        raise WrongModel(f"no model is named {name[:200]!r}; choose from {names}")
    return name


def read_chat(body: ChatBody, config: ModelConfig) -> list[Request]:
    if body.top_logprobs and not body.logprobs:
        raise InvalidRequest("top_logprobs needs logprobs; set that to true")
    media: list[InlineMedia] = []
    messages = [
        _read_message(message, f"messages[{index}]", media)
        for index, message in enumerate(body.messages)
    ]
    effort = {"reasoning_effort": body.reasoning_effort} if body.reasoning_effort else {}
    limit = body.max_tokens if body.max_completion_tokens is None else body.max_completion_tokens
    request = Request(
        prompt=Chat(messages, effort | body.chat_template_kwargs),
        sampling=_read_sampling(body, limit, body.top_logprobs if body.logprobs else None),
        tools=read_tools(body.tools, "tools"),
        tool_choice=ToolChoice.parse(body.tool_choice),
        parallel_tool_calls=body.parallel_tool_calls,
        media=media,
        **_read_shared(body, config),
    )
    return [request]


def read_text(body: TextBody, config: ModelConfig) -> list[Request]:
    """One request for each prompt."""
    if (embeddings := body.prompt_embeds) is None:
        prompts = split_inputs(body.prompt, "prompt")
    elif body.prompt:
        raise InvalidRequest("prompt_embeds stands in place of prompt; send only one of them")
    else:
        prompts = [Tensor(embeddings.dtype, embeddings.shape, embeddings.data)]
    config.limits.check("max_choices", len(prompts) * body.n, "choices (prompts times n)")
    sampling = _read_sampling(body, body.max_tokens, body.logprobs)
    shared = _read_shared(body, config)
    return [Request(prompt=prompt, sampling=sampling, **shared) for prompt in prompts]


def split_inputs(value: str | list[str | int | list[int]], field: str) -> list[str | list[int]]:
    """OpenAI's four forms: a text, a list of ids, or a list of either."""
    if isinstance(value, str):
        return [value]
    kinds = set(map(type, value))
    if kinds == {int}:
        return [cast(list[int], value)]
    if int in kinds or not value:
        raise InvalidRequest(f"{field} must be a text, a list of token ids, or a list of those")
    return cast(list[str | list[int]], value)


def _read_shared(body: GenerationBody, config: ModelConfig) -> dict[str, Any]:
    return {
        "n": body.n,
        "stop": [body.stop] if isinstance(body.stop, str) else body.stop,
        "include_stop": body.include_stop_str_in_output,
        "ignore_eos": body.ignore_eos,
        "constraint": _read_constraint(body),
        "adapter": choose_adapter(body.model, config),
    }


def _read_sampling(body: GenerationBody, max_tokens: int | None, logprobs: int | None) -> Sampling:
    return Sampling(
        max_tokens=max_tokens,
        min_tokens=body.min_tokens,
        temperature=body.temperature,
        top_k=0 if body.top_k == -1 else body.top_k,
        top_p=body.top_p,
        min_p=body.min_p,
        typical_p=body.typical_p,
        repetition_penalty=body.repetition_penalty,
        frequency_penalty=body.frequency_penalty,
        presence_penalty=body.presence_penalty,
        logit_bias=body.logit_bias,
        seed=body.seed,
        stop_token_ids=body.stop_token_ids,
        logprobs=logprobs,
    )


def _read_constraint(body: GenerationBody) -> Constraint | None:
    candidates = (
        _read_response_format(body.response_format),
        Constraint.from_grammar(body.grammar) if body.grammar else None,
        Constraint("regex", body.regex) if body.regex else None,
    )
    given = [constraint for constraint in candidates if constraint]
    if len(given) > 1:
        raise InvalidRequest("response_format, grammar and regex exclude each other; send one")
    return given[0] if given else None


def _read_response_format(value: dict[str, Any] | None) -> Constraint | None:
    match value:
        case None | {"type": "text"}:
            return None
        case {"type": "json_object"}:
            schema = value.get("schema") or {"type": "object"}  # llama.cpp's clients add one.
            return Constraint("json_schema", msgspec.json.encode(schema).decode())
        case {"type": "json_schema", "json_schema": {"schema": dict() | bool() as schema}}:
            return Constraint("json_schema", msgspec.json.encode(schema).decode())
        case {"type": "structural_tag"}:
            return Constraint("structural_tag", msgspec.json.encode(value).decode())
    raise InvalidRequest(
        "response_format must have the type text, json_object, structural_tag, or json_schema "
        'together with "json_schema": {"schema": ...}'
    )


def _read_message(message: MessageBody, field: str, media: list[InlineMedia]) -> Message:
    """Appends the message's media to `media`."""
    if message.function_call or message.audio:
        name = "function_call" if message.function_call else "audio"
        raise Unsupported(f"{field}.{name} is not supported; leave it out")
    content = message.content or message.refusal or ""
    if isinstance(content, list):
        content = tuple(
            _read_part(part, f"{field}.content[{index}]", media)
            for index, part in enumerate(content)
        )
    return Message(
        role=message.role,
        content=content,
        name=message.name or "",
        reasoning=message.reasoning_content or message.reasoning or "",
        tool_calls=read_past_calls(message.tool_calls, f"{field}.tool_calls"),
        tool_call_id=message.tool_call_id or "",
    )


def _read_part(part: dict[str, Any], field: str, media: list[InlineMedia]) -> str | MediaSlot:
    kind = str(part.get("type"))
    match kind, part.get(kind):
        case "text" | "refusal", str(text):
            return text
        case "input_audio", {"data": str(data)}:
            media.append(InlineMedia("audio", data, field))
        case _, {"url": str(data)} | str(data) if kind in URL_PARTS:
            media.append(InlineMedia(URL_PARTS[kind], data, field))
        case _:
            raise InvalidRequest(
                f"{field} is not a supported content part; use a well-formed text, image_url, "
                "video_url, audio_url or input_audio part"
            )
    return MediaSlot(media[-1].modality)
