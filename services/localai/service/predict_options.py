"""Translates `PredictOptions` into a `Request`, with the meaning that LocalAI gives each field."""

import re
from typing import TYPE_CHECKING, Any

from ....common.chat.messages import Chat, Message, Tool, read_past_calls, read_tools
from ....common.constraints import Constraint, ToolChoice
from ....common.engine import Modality, Sampling
from ....common.errors import InvalidRequest, Unsupported
from ....common.limits import Limits
from ....common.media.inline import InlineMedia
from ....common.media.placement import LOCALAI_MARKER
from ....common.pipeline.request import Request
from ....common.text.json_input import read_json
from ..backend_pb2 import PredictOptions
from .prompts import Prompts
from .triggers import wait_for_triggers

if TYPE_CHECKING:
    from ....common.pipeline.model import Model

ADAPTER_KEY = "lora_adapter"
SCHEMA_KEY = "json_schema"
"""LocalAI drops or weakens most schemas, but passes a chat request's metadata on as it is."""
MEDIA_FIELDS: dict[str, Modality] = {"Images": "image", "Videos": "video", "Audios": "audio"}


def read_predict_options(options: PredictOptions, model: "Model", prompts: Prompts) -> Request:
    limits = model.config.limits
    is_joined = prompts.is_joined_chat(options)
    # Some of LocalAI's routes send a bare join of the messages as Prompt too; the template wins.
    is_chat = options.UseTokenizerTemplate and len(options.Messages) > 0
    tools = read_tools(_read_optional_json(options.Tools, "Tools", limits), "Tools")
    tool_choice = ToolChoice.parse(options.ToolChoice)
    is_lazy = prompts.triggers and tool_choice.mode == "auto" and not (is_chat or is_joined)
    has_tools = bool(tools)
    if not (is_chat or is_joined or _parses_raw_calls(options, tools, model)):
        tools, tool_choice = (), ToolChoice("auto")
    limits.check("max_grammar_bytes", len(options.Grammar), "bytes of Grammar")
    constraint = _read_constraint(options, tools, tool_choice, is_joined)
    if constraint and constraint.kind == "gbnf" and is_lazy:
        constraint = wait_for_triggers(constraint, prompts.triggers, has_tools)
    return Request(
        prompt=_read_chat(options, limits) if is_chat or is_joined else options.Prompt,
        sampling=_read_sampling(options, limits),
        stop=tuple(options.StopPrompts),
        ignore_eos=options.IgnoreEOS,
        constraint=constraint,
        tools=tools,
        tool_choice=tool_choice,
        # llama.cpp does so, and a small quantized model often needs it.
        finishes_calls=bool(model.config.checkpoint.is_gguf and model.codec.trained_tool_format),
        media=[
            InlineMedia(modality, data, f"{field}[{index}]")
            for field, modality in MEDIA_FIELDS.items()
            for index, data in enumerate(getattr(options, field))
        ],
        adapter=options.Metadata.get(ADAPTER_KEY) or None,
    )


def _read_constraint(
    options: PredictOptions, tools: tuple[Tool, ...], choice: ToolChoice, is_joined: bool
) -> Constraint | None:
    if (schema := options.Metadata.get(SCHEMA_KEY, "")).strip():
        return Constraint("json_schema", schema)
    if not options.Grammar.strip():
        return None
    constraint = Constraint.from_grammar(options.Grammar)
    has_call_grammar = choice.mode != "none" and any(
        is_joined or tool["function"].get("strict") for tool in tools
    )
    if constraint.kind == "gbnf" and has_call_grammar and _is_call_grammar(options.Grammar, tools):
        return None
    return constraint


def _is_call_grammar(gbnf: str, tools: tuple[Tool, ...]) -> bool:
    """With a strict tool or no template, LocalAI sends GBNF for a call syntax of its own.

    If it cannot convert the tools, as when two of them have `$defs`, it sends the response
    format's GBNF after all. That has one alternative at its root, and names no tool.
    """
    functions = [tool["function"] for tool in tools]
    if len(functions) == 1 or "root ::= root-0" not in gbnf.splitlines():
        return True
    constants = set(re.findall(r'::= "\\"([^"\\]+)\\""$', gbnf, re.MULTILINE))
    return any(function["name"] in constants for function in functions)


def _parses_raw_calls(options: PredictOptions, tools: tuple[Tool, ...], model: "Model") -> bool:
    """With a raw prompt, tools are LocalAI's job, unless the YAML names a parser of ours."""
    named = model.config.options.tool_format or model.config.options.tool_parser
    return bool(tools and named and model.codec.parses_calls and not options.Grammar)


def _read_sampling(options: PredictOptions, limits: Limits) -> Sampling:
    if options.Mirostat:
        raise Unsupported("no engine supports Mirostat; set mirostat to 0")
    if options.TailFreeSamplingZ not in (0, 1):
        raise Unsupported("no engine supports TailFreeSamplingZ; set tfz to 1")
    wants_logprobs = options.Logprobs > 0 or options.TopLogprobs > 0
    return Sampling(
        max_tokens=options.Tokens if options.Tokens > 0 else None,
        temperature=options.Temperature,
        top_k=max(options.TopK, 0),
        top_p=_mass_or_off(options.TopP),
        min_p=options.MinP,
        typical_p=_mass_or_off(options.TypicalP),
        repetition_penalty=options.Penalty or 1.0,
        repetition_window=max(options.Repeat, 0),
        frequency_penalty=options.FrequencyPenalty,
        presence_penalty=options.PresencePenalty,
        logit_bias=_read_optional_json(
            options.LogitBias, "LogitBias", limits, dict[int, float] | None
        )
        or {},
        seed=None if options.Seed == -1 else options.Seed,
        logprobs=options.TopLogprobs if wants_logprobs else None,
    )


def _mass_or_off(value: float) -> float:
    return 1.0 if value <= 0 or value >= 1 else value  # NaN passes, to be refused by name.


def _read_chat(options: PredictOptions, limits: Limits) -> Chat:
    limits.check("max_messages", len(options.Messages), "Messages")
    messages = []
    for index, message in enumerate(options.Messages):
        field = f"Messages[{index}].tool_calls"
        calls = read_past_calls(_read_optional_json(message.tool_calls, field, limits), field)
        messages.append(
            Message(
                role=message.role,
                content=message.content,
                name=message.name,
                reasoning=message.reasoning_content,
                tool_calls=calls,
                tool_call_id=message.tool_call_id,
            )
        )
    messages = messages or [Message(role="user", content=LOCALAI_MARKER.sub("", options.Prompt))]
    return Chat(messages, _read_variables(options, limits))


def _read_variables(options: PredictOptions, limits: Limits) -> dict[str, Any]:
    metadata = options.Metadata
    text = metadata.get("chat_template_kwargs", "")
    variables = (
        _read_optional_json(text, "chat_template_kwargs", limits, dict[str, Any] | None) or {}
    )
    variables.pop(SCHEMA_KEY, None)  # LocalAI copies all metadata into the template's variables.
    for key in ("enable_thinking", "continue_final_message", "add_generation_prompt"):
        if value := metadata.get(key, "").lower():
            if value not in ("true", "false"):
                raise InvalidRequest(f"the metadata key {key} must be true or false")
            variables[key] = value == "true"
    if effort := metadata.get("reasoning_effort"):
        variables["reasoning_effort"] = effort
    return variables


def _read_optional_json(text: str, field: str, limits: Limits, kind: Any = Any) -> Any:
    return read_json(text, field, limits, kind) if text.strip() else None
