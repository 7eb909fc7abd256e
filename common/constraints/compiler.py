"""Decides what a request needs constrained, and returns a grammar that llguidance has accepted."""

import json
import re
import threading
from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Any

from llguidance import LLMatcher, LLParserLimits, LLTokenizer

from ..errors import InvalidRequest
from ..json_types import is_dict
from ..parsing import Formats, ToolFormat
from ..parsing.syntax import for_prompt
from ..text.vocabulary import backend_of, build_vocabulary
from .grammar import LarkWriter, SpecialTokens, check_depth
from .request import Constraint, Mode, ToolChoice
from .schemas import check_nesting
from .turn import Opening, Turn, write_turn

_CACHE_SIZE = 64
_AUTO = ToolChoice()
_POSITION = re.compile(r"^at \d+\(\d+\): ")


class GrammarCompiler:
    """One for each model. Safe to call from several threads; too slow for the event loop."""

    def __init__(self, hf_tokenizer: Any, formats: Formats, eos_token_ids: Sequence[int]) -> None:
        self._hf_tokenizer = hf_tokenizer
        self._formats = formats
        self._eos_token_ids = list(eos_token_ids)
        self._lock = threading.Lock()
        self._vocabulary: tuple[LLTokenizer, SpecialTokens] | None = None
        self._cached = lru_cache(_CACHE_SIZE)(self._build)

    def compile(
        self,
        constraint: Constraint | None = None,
        *,
        prompt: str | None = None,
        tools: Sequence[Mapping[str, Any]] = (),
        choice: ToolChoice = _AUTO,
        parallel_calls: bool = True,
    ) -> str | None:
        """A Lark grammar, or None if nothing needs constraining.

        With a `prompt`, constraints begin after the thinking block that it opens or allows.
        """
        functions = [tool.get("function", tool) for tool in tools]
        is_strict = choice.mode != "none" and any(f.get("strict") for f in functions)
        offered = _offered(functions, choice)
        tool_format = self._formats.tool if offered else None
        if is_strict or choice.mode in ("required", "named"):
            constraint = None  # LocalAI sends a grammar for its own call syntax with these
            if tool_format is None:
                raise InvalidRequest(
                    "tool_choice and strict tools cannot be enforced, as this model's call syntax "
                    "is not known; name it with the option tool_format:"
                )
        elif choice.mode == "none":
            tool_format = None if constraint else tool_format
            offered = dict.fromkeys(offered)
        elif constraint is None and parallel_calls:
            return None
        if constraint is None and tool_format is None:
            return None

        formats = self._formats
        opening = (
            Opening() if prompt is None else Opening.of(formats.reasoning, formats.tool, prompt)
        )
        if tool_format:
            tool_format = for_prompt(tool_format, prompt or "")
            check_nesting(list(offered.values()), "a tool's schema")
        parallel = parallel_calls and choice.mode != "named"

        def build(tools: Mapping[str, Any]) -> str:
            schemas = json.dumps(tools if tool_format else {})
            return self._cached(opening, constraint, tool_format, schemas, choice.mode, parallel)

        try:
            return build(offered)
        except InvalidRequest:
            if choice.mode != "auto" or tool_format is None:
                raise
        # Under `auto`, only a strict tool has asked for its schema to be enforced.
        strict = {function["name"] for function in functions if function.get("strict")}
        return build({n: s if n in strict else _keys_only(s) for n, s in offered.items()})

    def _build(
        self,
        opening: Opening,
        constraint: Constraint | None,
        tool_format: ToolFormat | None,
        schemas: str,
        mode: Mode,
        parallel: bool,
    ) -> str:
        tools = json.loads(schemas)
        turn = Turn(opening, constraint, tool_format, tools, mode, parallel)
        try:
            what = f"the grammar ({constraint.kind})" if constraint else "the tools"
            return self._validated(turn, what)
        except InvalidRequest:
            # llguidance does not say which schema it objects to, so try each alone.
            for name, schema in tools.items() if mode != "none" else ():
                alone = Turn(Opening(), None, tool_format, {name: schema}, "named", parallel=False)
                self._validated(alone, f"the schema of tool {name!r}")
            raise

    def _validated(self, turn: Turn, what: str) -> str:
        tokenizer, specials = self._load_vocabulary()
        try:
            lark = write_turn(LarkWriter(specials), turn)
            check_depth(lark)
            limits = LLParserLimits(verbose_errors=False)
            matcher = LLMatcher(tokenizer, lark, log_level=0, limits=limits)
        except RecursionError:
            raise InvalidRequest(f"{what} is nested too deeply; flatten it") from None
        except (AttributeError, OverflowError, TypeError, ValueError) as error:
            # Schemas and tags are users' JSON, in which any field may have the wrong type.
            raise InvalidRequest(f"{what} is malformed: {error}") from error
        matcher.compute_bitmask()  # some faults, such as an empty language, show only now
        if matcher.is_error():
            raise InvalidRequest(f"{what} cannot be enforced: {_cause(matcher.get_error())}")
        return lark

    def _load_vocabulary(self) -> tuple[LLTokenizer, SpecialTokens]:
        with self._lock:
            if self._vocabulary is None:
                self._vocabulary = _vocabulary(self._hf_tokenizer, self._eos_token_ids)
            return self._vocabulary


def _offered(functions: Sequence[Mapping[str, Any]], choice: ToolChoice) -> dict[str, Any]:
    offered = {function.get("name", ""): function.get("parameters") for function in functions}
    if not all(name and isinstance(name, str) for name in offered):
        raise InvalidRequest("every tool needs a name")
    if choice.mode == "required" and not offered:
        raise InvalidRequest("tool_choice is required, but the request offers no tools")
    if choice.mode != "named":
        return offered
    if choice.name is None or choice.name not in offered:
        raise InvalidRequest(f"tool_choice names {choice.name!r}, which is not among the tools")
    return {choice.name: offered[choice.name]}


def _keys_only(parameters: Any) -> Any:
    properties = parameters.get("properties") if is_dict(parameters) else None
    return {"properties": dict.fromkeys(properties, True)} if is_dict(properties) else {}


def _vocabulary(hf_tokenizer: Any, eos_token_ids: list[int]) -> tuple[LLTokenizer, SpecialTokens]:
    backend = backend_of(hf_tokenizer)
    tokenizer = build_vocabulary(backend, eos_token_ids)
    added = backend.get_added_tokens_decoder().items()
    specials = {token.content: id_ for id_, token in added if tokenizer.is_special_token(id_)}
    return tokenizer, SpecialTokens(specials)


def _cause(error: str) -> str:
    """llguidance's message, without its excerpt of a grammar that the user never wrote."""
    if error.startswith("NoExtension"):
        return "no text satisfies it"
    message = re.split(r"\n\s*\d+ \| |\n<", error, maxsplit=1)[0]
    return " ".join(_POSITION.sub("", message).split())[:400]
