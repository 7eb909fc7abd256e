"""The fields that every generating route takes, and the `Request` that they make."""

from collections.abc import AsyncGenerator
from contextlib import aclosing
from dataclasses import replace
from typing import TYPE_CHECKING, Annotated, Any, ClassVar

import msgspec
from msgspec import Meta, Struct

from ....common.constraints import Constraint
from ....common.engine import Sampling
from ....common.errors import InvalidRequest
from ....common.pipeline.request import Output, Request
from .body import Int64
from .models import choose_adapter
from .pairing import PairingBody

if TYPE_CHECKING:
    from ....common.pipeline.model import Model

NO_LIMIT = -1
"""How llama.cpp's and vLLM's clients turn off `max_tokens` and `top_k`."""
SAMPLING_FIELDS = (
    *("temperature", "top_k", "top_p", "min_p", "typical_p", "seed", "logit_bias", "min_tokens"),
    *("repetition_penalty", "frequency_penalty", "presence_penalty", "stop_token_ids"),
)
# Each of these restricts the output on some route or server. Ignoring one would pass a free answer
# off as a constrained one.
CONSTRAINTS = """
    structured_outputs grammar regex response_format output_format output_config text format
    json_schema schema structural_tag ebnf grammar_string guided_json guided_regex guided_choice
    guided_grammar guided_whitespace_pattern tools tool_choice allowed_token_ids bad_words
    banned_strings banned_tokens stop stop_sequences max_tokens max_completion_tokens
    max_output_tokens
"""


class StructuredOutputs(Struct, forbid_unknown_fields=True):
    """vLLM's spelling of a constraint. Its other options are refused, as we would not keep them."""

    json: str | dict[str, Any] | None = None
    json_object: bool | None = None
    regex: str | None = None
    choice: Annotated[list[str], Meta(min_length=1)] | None = None
    grammar: str | None = None
    structural_tag: str | None = None


class GenerationBody(PairingBody, kw_only=True):
    """A sampling field that is None takes the model's default. Extensions use vLLM's names."""

    constraints: ClassVar[frozenset[str]] = frozenset(CONSTRAINTS.split())
    synonyms: ClassVar[dict[str, str]] = {
        "repeat_penalty": "repetition_penalty",
        "n_predict": "max_tokens",
        "num_predict": "max_tokens",
    }

    stream: bool = False
    temperature: float | None = None
    top_k: Int64 | None = None
    top_p: float | None = None
    min_p: float | None = None
    typical_p: float | None = None
    repetition_penalty: float | None = None
    repeat_last_n: Annotated[int, Meta(ge=NO_LIMIT, le=2**31)] | None = None
    frequency_penalty: float | None = None
    presence_penalty: float | None = None
    logit_bias: dict[int, float] | None = None
    seed: Int64 | None = None
    min_tokens: Int64 | None = None
    stop_token_ids: tuple[int, ...] | None = None
    ignore_eos: bool = False
    thinking_token_budget: Annotated[int, Meta(ge=NO_LIMIT, le=2**31)] = NO_LIMIT
    grammar: str = ""
    regex: str = ""
    structured_outputs: StructuredOutputs | None = None
    # For the chat template, so text completions have no use for them. `think` is Ollama's.
    chat_template_kwargs: dict[str, Any] = {}
    enable_thinking: bool | None = None
    think: bool | str | None = None
    documents: list[dict[str, Any]] = []


def read_sampling(body: GenerationBody, model: "Model", **own: int | None) -> Sampling:
    """`own` has the settings that each protocol spells in its own way, such as `max_tokens`."""
    given = {name: getattr(body, name) for name in SAMPLING_FIELDS} | own
    if body.repeat_last_n == 0:  # As in llama.cpp, where 0 is off and -1 is the whole context.
        given["repetition_penalty"] = 1.0
    elif body.repeat_last_n:
        given["repetition_window"] = max(body.repeat_last_n, 0)
    values: dict[str, Any] = model.sampling_defaults | {
        k: v for k, v in given.items() if v is not None
    }
    for name in ("max_tokens", "top_k"):
        if values.get(name) == NO_LIMIT:
            del values[name]
    return Sampling(**values)


def new_request(
    body: GenerationBody,
    model: "Model",
    *,
    output_format: Constraint | None,
    first_sequence: int = 0,
    **fields: Any,
) -> Request:
    """`output_format` is the protocol's own constraint, and `fields` are those of `Request`."""
    if body.thinking_token_budget != NO_LIMIT:
        fields["thinking_token_budget"] = body.thinking_token_budget
    return Request(
        constraint=_only_constraint(body, output_format),
        ignore_eos=body.ignore_eos,
        adapter=choose_adapter(body.model, model.config),
        disaggregation=body.read_pairing(first_sequence),
        **fields,
    )


async def without_tokens(outputs: AsyncGenerator[Output, None]) -> AsyncGenerator[Output, None]:
    """For `max_tokens: 0`. An engine generates at least one token, which is dropped here."""
    nothing: dict[str, Any] = {"token_ids": [], "text": "", "events": None, "logprobs": []}
    async with aclosing(outputs):
        async for output in outputs:
            if output.finish_reason:
                yield replace(
                    output, **nothing, num_tokens=0, finish_reason="length", matched_stop=None
                )


def template_variables(body: GenerationBody, effort: str | None, **own: Any) -> dict[str, Any]:
    """Most templates that can skip reasoning have a switch, not a level.

    `own` has what a protocol says in its own fields. `chat_template_kwargs` overrules the rest.
    """
    variables: dict[str, Any] = {}
    if effort := effort or (body.think if isinstance(body.think, str) else None):
        variables["reasoning_effort"] = effort
    for switch in (False if effort == "none" else None, body.think, body.enable_thinking):
        if isinstance(switch, bool):
            variables["enable_thinking"] = switch
    if body.documents:
        variables["documents"] = body.documents
    return variables | own | body.chat_template_kwargs


def schema_constraint(schema: Any) -> Constraint:
    return Constraint("json_schema", msgspec.json.encode(schema).decode())


def any_object() -> Constraint:
    return schema_constraint({"type": "object"})


def _only_constraint(body: GenerationBody, output_format: Constraint | None) -> Constraint | None:
    extra = body.structured_outputs or StructuredOutputs()
    given = [output_format] if output_format else []
    given += [Constraint.from_grammar(text) for text in (body.grammar, extra.grammar) if text]
    given += [Constraint("regex", text) for text in (body.regex, extra.regex) if text]
    if isinstance(extra.json, str):
        given.append(Constraint("json_schema", extra.json))
    elif extra.json is not None:
        given.append(schema_constraint(extra.json))
    if extra.json_object:
        given.append(any_object())
    if extra.choice:
        given.append(Constraint("regex", "|".join(map(_literal_pattern, extra.choice))))
    if extra.structural_tag:
        given.append(Constraint("structural_tag", extra.structural_tag))
    if len(given) > 1:
        raise InvalidRequest(
            "a response format, grammar, regex and the kinds of structured_outputs exclude each "
            "other; send one"
        )
    return given[0] if given else None


def _literal_pattern(text: str) -> str:
    """`re.escape` writes escapes that llguidance's regular expressions do not have."""
    return "".join(c if c.isalnum() or not c.isascii() else f"\\x{ord(c):02x}" for c in text)
