"""Builds a grammar that llguidance has accepted. It runs in the worker; see `sandbox.py`."""

import json
import re
from collections import Counter
from collections.abc import Callable, Generator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

from llguidance import LLMatcher, LLParserLimits
from tokenizers import Tokenizer

from ..errors import InvalidRequest
from ..text.vocabulary import build_vocabulary, describe_gaps
from .checks import OutputSchemas, build_validator
from .grammar import structural_tag
from .grammar.writer import LarkWriter, SpecialTokens, check_depth
from .request import Constraint
from .schema import schemas
from .schema.canonical import canonical
from .schema.loosening import outline, restate, tightest
from .schema.schemas import Schema
from .turn import Opening, TurnSpec, write_turn
from .turn_request import TurnRequest

_POSITION = re.compile(r"^at \d+\(\d+\): ")
_LIMITS = LLParserLimits(verbose_errors=False)
_NO_TEXT = "no text satisfies it"


@dataclass(frozen=True, slots=True)
class CompiledGrammar:
    lark: str
    unenforced: OutputSchemas
    """The schemas of which `lark` enforces only a part."""
    num_bytes: int = 0
    """The memory that compiling it took, which is about what an engine needs for a sequence."""


class GrammarCompiler:
    def __init__(self, tokenizer_json: str, eos_token_ids: Sequence[int]) -> None:
        tokenizer = Tokenizer.from_str(tokenizer_json)
        self._vocabulary = build_vocabulary(tokenizer, eos_token_ids)
        added = tokenizer.get_added_tokens_decoder().items()
        is_special = self._vocabulary.is_special_token
        self._specials = SpecialTokens({token.content: id for id, token in added if is_special(id)})

    def compile(self, request: TurnRequest) -> CompiledGrammar:
        unenforced = OutputSchemas()
        constraint = request.constraint
        subject = f"the grammar ({constraint.kind})" if constraint else "the tools"
        with _blaming(subject):
            constraint = constraint and self._fit_constraint(constraint, unenforced)
        tools = {
            name: self._fit_tool(request, name, parameters, unenforced)
            for name, parameters in json.loads(request.tools).items()
        }
        turn = TurnSpec(
            request.opening, constraint, request.tool_format, tools, request.mode, request.parallel
        )
        with _blaming(subject):
            return CompiledGrammar(self._accepted(turn), unenforced)

    def _fit_constraint(self, constraint: Constraint, unenforced: OutputSchemas) -> Constraint:
        if constraint.kind == "json_schema":
            schema = schemas.load(constraint.source)
            schema, unenforced.answer = self._fit(schema, _answer)
            return replace(constraint, source=json.dumps(schema))
        if constraint.kind == "structural_tag":
            tag = structural_tag.load(constraint.source)
            self._fit_tag(tag, unenforced)
            return replace(constraint, source=json.dumps({"format": tag}))
        return constraint

    def _fit_tag(self, tag: structural_tag.Format, unenforced: OutputSchemas) -> None:
        """Loosens, in place, the schemas whose values can be found in the output afterwards."""
        found = list(structural_tag.find_schemas(tag))
        uses = Counter(begin for begin, _ in found)
        for begin, node in found:
            if begin is None or uses[begin] > 1:
                node["json_schema"] = restate(canonical(node["json_schema"]))
                continue
            node["json_schema"], whole = self._fit(node["json_schema"], _answer)
            if whole and begin:
                unenforced.tags[begin] = whole
            elif whole:
                unenforced.answer = whole

    def _fit_tool(
        self, request: TurnRequest, name: str, parameters: Any, unenforced: OutputSchemas
    ) -> Schema | None:
        match parameters:
            case None:
                return None
            case {"properties": {"input": {schemas.LARK: str(lark)}}}:
                # Nothing could validate the output afterwards, so it is never loosened.
                return schemas.text_parameters({schemas.LARK: lark})
            case _:
                pass

        def turn_of(schema: Schema) -> TurnSpec:
            return TurnSpec(Opening(), None, request.tool_format, {name: schema}, "named", False)

        try:
            with _blaming(f"the schema of tool {name!r}"):
                schema, whole = self._fit(parameters, turn_of)
        except InvalidRequest:
            if name in request.binding:
                raise
            return outline(parameters)
        if whole and name in request.binding:
            unenforced.calls[name] = whole
        return schema

    def _fit(self, schema: Any, turn_of: Callable[[Schema], TurnSpec]) -> tuple[Schema, str | None]:
        """The schema to enforce and, if that is looser, the whole one to validate against."""
        whole = restate(canonical(schema))
        schemas.check_reference_depth(whole)
        errors: list[InvalidRequest] = []

        def compiles(candidate: Schema) -> bool:
            try:
                self._accepted(turn_of(candidate))
            except InvalidRequest as error:
                if _NO_TEXT in str(error):  # Under a looser grammar, every output would be invalid.
                    raise
                errors.append(error)
                return False
            return True

        if (enforced := tightest(whole, compiles)) is None:
            raise errors[0]
        if enforced == whole:
            return whole, None
        build_validator(whole)  # This refuses a malformed schema, which loosening would hide.
        return enforced, json.dumps(whole)

    def _accepted(self, turn: TurnSpec) -> str:
        lark = write_turn(LarkWriter(self._specials), turn)
        check_depth(lark)
        matcher = LLMatcher(self._vocabulary, lark, log_level=0, limits=_LIMITS)
        matcher.compute_bitmask()  # Some faults, such as an empty language, show only now.
        if matcher.is_error():
            cause = _cause(matcher.get_error())
            gaps = describe_gaps(self._vocabulary) if cause == _NO_TEXT else ""
            raise InvalidRequest(f"{cause} ({gaps}, among others)" if gaps else cause)
        return lark


def _answer(schema: Schema) -> TurnSpec:
    return TurnSpec(
        Opening(), Constraint("json_schema", json.dumps(schema)), None, {}, "auto", False
    )


@contextmanager
def _blaming(subject: str) -> Generator[None]:
    try:
        yield
    except InvalidRequest as error:
        raise InvalidRequest(f"{subject} cannot be enforced: {error}") from None
    except RecursionError:
        raise InvalidRequest(f"{subject} is nested too deeply; flatten it") from None
    except KeyError as error:
        raise InvalidRequest(f"{subject} lacks the field {error}") from None
    except (AttributeError, OverflowError, TypeError, ValueError) as error:
        # Schemas and tags are users' JSON, in which any field may have the wrong type.
        raise InvalidRequest(f"{subject} is malformed: {error}") from None


def _cause(error: str) -> str:
    """llguidance's message, without its excerpt of a grammar that the user never wrote."""
    if error.startswith("NoExtension"):
        return _NO_TEXT
    message = re.split(r"\n\s*\d+ \| |\n<", error, maxsplit=1)[0]
    message = " ".join(_POSITION.sub("", message).split())[:400]
    return f"{_NO_TEXT} ({message})" if "Unsatisfiable schema" in message else message
