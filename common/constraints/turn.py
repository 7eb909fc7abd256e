"""The grammar of a whole turn: the thinking block, then an answer or calls."""

import json
from dataclasses import dataclass
from typing import Any

from ..parsing import ReasoningFormat, ToolFormat
from ..parsing.formats.syntax import (
    CallSyntax,
    Channels,
    ReasoningBlock,
    channels_of,
    for_prompt,
    marker_of,
)
from ..parsing.formats.tool_calls import HARMONY
from ..parsing.turn.answer import openers_of
from .grammar import lexemes, structural_tag
from .grammar.tool_calls import Calls, bare_start
from .grammar.values import json_value
from .grammar.writer import Expr, LarkWriter, optional, quoted, regex, repeat
from .request import Constraint, Mode

_GAP = Expr(r"/\n{1,2}/?")  # what templates put after a marker
_NEXT_MESSAGE = "<|start|>assistant"


@dataclass(frozen=True, slots=True)
class Opening:
    """All that a grammar needs to know about the prompt, so that grammars can be cached."""

    opened: ReasoningBlock | None = None
    may_open: tuple[ReasoningBlock, ...] = ()
    wrappers: tuple[tuple[str, str], ...] = ()
    is_harmony: bool = False
    channels: Channels | None = None

    @classmethod
    def of(
        cls, reasoning: ReasoningFormat | None, tool: ToolFormat | None, prompt: str
    ) -> "Opening":
        if any(row and row.name == HARMONY for row in (reasoning, tool)):
            return cls(is_harmony=not prompt.rstrip().endswith("<|message|>"))
        channels = channels_of(tool, reasoning)
        if channels and not prompt.rstrip().endswith(channels.header_ends):
            return cls(channels=channels)
        if reasoning is None:
            return cls()
        row = for_prompt(reasoning, prompt)
        if (opened := row.opened_by(prompt)) or row.closed_by(prompt):
            return cls(opened, wrappers=row.wrappers)
        # "Here is my thought process:" begins like any answer. A model that was not asked for the
        # phrase would be led into it by the mask, and would never write the closer.
        is_asked = any(block.open in prompt for block in row.blocks)
        blocks = tuple(block for block in row.blocks if is_asked or not block.open[0].isalpha())
        return cls(may_open=blocks, wrappers=row.wrappers)


@dataclass(frozen=True, slots=True)
class TurnSpec:
    """Its schemas, in the constraint and in the tools, are canonical and can be enforced."""

    opening: Opening
    constraint: Constraint | None
    tool_format: ToolFormat | None  # None if tools play no part
    tools: dict[str, Any]  # each name's parameters
    mode: Mode
    parallel: bool


def write_turn(grammar: LarkWriter, turn: TurnSpec) -> str:
    if turn.opening.is_harmony:
        return grammar.render(_harmony(grammar, turn))
    if turn.opening.channels:
        return grammar.render(_channels(grammar, turn, turn.opening.channels))
    if turn.opening == Opening() and turn.constraint and not turn.tool_format:
        return grammar.render(_constrained(grammar, turn.constraint))

    body = Expr(f"{_body(grammar, turn)} {_closing_tokens(grammar, turn)}")
    wrapped = [
        grammar.sequence(_opener(grammar, before), _GAP, body, optional(_closer(grammar, after)))
        for before, after in turn.opening.wrappers
    ]
    body = grammar.choice([body, *wrapped])
    if opened := turn.opening.opened:
        return grammar.render(f"{_thoughts(grammar, opened)} {body}")
    blocks = [f"{_opener(grammar, b.open)} {_thoughts(grammar, b)}" for b in turn.opening.may_open]
    return grammar.render(f"{optional(grammar.choice(blocks))} {body}" if blocks else body)


def _opener(grammar: LarkWriter, marker: str) -> Expr:
    """Lazy where it is text, so that it wins over an answer that could begin the same way."""
    if grammar.specials.occur_in(marker):
        return Expr(f"{_GAP} {grammar.sequence(marker)}")
    return grammar.rule(f"{_GAP} {quoted(marker)}", lazy=True)


def _closer(grammar: LarkWriter, marker: str) -> Expr:
    return grammar.choice([grammar.sequence(marker), grammar.sequence("\n", marker)])


def _closing_tokens(grammar: LarkWriter, turn: TurnSpec) -> str:
    """Kimi K3 closes its answer before its calls and its message after them, even if empty."""
    closers = [closer for _, closer in turn.opening.wrappers if grammar.specials.occur_in(closer)]
    return " ".join(optional(grammar.sequence(closer)) for closer in closers)


def _thoughts(grammar: LarkWriter, block: ReasoningBlock) -> Expr:
    text = grammar.text(block.close)
    gap = Expr(r"/[ \n]/?") if block.close[0].endswith(":") else _GAP
    return Expr(f"{grammar.choice(grammar.through(text, close) for close in block.close)} {gap}")


def _constrained(grammar: LarkWriter, constraint: Constraint) -> Expr:
    source = constraint.source
    match constraint.kind:
        case "json_schema":
            return json_value(grammar, json.loads(source))
        case "regex":
            return grammar.terminal(regex(source))
        case "gbnf":
            return lexemes.translate(grammar, source)
        case "structural_tag":
            return structural_tag.translate(grammar, structural_tag.load(source))


def _body(grammar: LarkWriter, turn: TurnSpec) -> Expr:
    answers = [_constrained(grammar, turn.constraint)] if turn.constraint else []
    if turn.tool_format is None:
        return answers[0]
    dialects = turn.tool_format.dialects
    closing = _closing_tokens(grammar, turn)
    if answers:
        # Only a marker can tell a call from an answer that is JSON too.
        marked = next(dialect for dialect in dialects if not dialect.bare)
        return grammar.choice([*answers, f"{closing} {_calls(grammar, marked, turn).run()}"])
    if turn.mode in ("required", "named"):
        return Expr(f"{closing} {_calls(grammar, dialects[0], turn).run()}")

    markers = openers_of(dialects).usual
    starts = [bare_start(dialect, list(turn.tools)) for dialect in dialects if dialect.bare]
    text = grammar.text(markers, not_starting=starts)
    if turn.mode == "none":
        return text
    dialect = dialects[0]
    calls = _calls(grammar, dialect, turn)
    if dialect.bare:
        return grammar.choice([text, calls.run()])
    marker = marker_of(dialect.open)
    lead = grammar.through(text, marker)
    if closing and grammar.specials.occur_in(marker):
        lead = grammar.choice([lead, f"{text} {closing} {grammar.sequence(marker)}"])
    block = f"{lead} {calls.block(already_written=marker)}"
    return grammar.rule(f"{repeat(block, 0, None if turn.parallel else 1)} {text}")


def _calls(grammar: LarkWriter, dialect: CallSyntax, turn: TurnSpec) -> Calls:
    return Calls(grammar, dialect, turn.tools, turn.parallel)


def _channels(grammar: LarkWriter, turn: TurnSpec, channels: Channels) -> Expr:
    """A message of reasoning, then an answer or calls, which may have a preamble."""
    dialects = turn.tool_format.dialects if turn.tool_format else ()
    text = grammar.text([*channels.ends, channels.start, *openers_of(dialects).usual])

    def message(header: str) -> Expr:
        body = grammar.through(text, channels.ends[0])
        return optional(grammar.sequence(header, body, channels.start))

    endings: list[Expr] = []
    if turn.mode in ("auto", "none") or not dialects:
        answer = _constrained(grammar, turn.constraint) if turn.constraint else text
        endings.append(grammar.sequence(channels.answer, answer))
    if dialects and turn.mode != "none":
        preamble = message(channels.answer) if turn.mode == "auto" and not turn.constraint else ""
        endings.append(grammar.sequence(preamble, _calls(grammar, dialects[0], turn).run()))
    start = optional(grammar.sequence(channels.start))
    end = (
        optional(grammar.sequence(channels.ends[0]))
        if grammar.specials.occur_in(channels.ends[0])
        else ""
    )
    return Expr(f"{start} {message(channels.thinking)} {grammar.choice(endings)} {end}")


def _harmony(grammar: LarkWriter, turn: TurnSpec) -> Expr:
    """Harmony: analysis, then a final message or one call, which may have a preamble."""
    text = grammar.text(["<|end|>", "<|start|>", "<|channel|>", "<|call|>", "<|return|>"])

    def message(channel: str) -> Expr:
        header = f"<|channel|>{channel}<|message|>"
        return optional(grammar.sequence(header, grammar.through(text, "<|end|>"), _NEXT_MESSAGE))

    endings: list[Expr] = []
    if turn.mode in ("auto", "none") or not turn.tool_format:
        answer = _constrained(grammar, turn.constraint) if turn.constraint else text
        endings.append(grammar.sequence("<|channel|>final<|message|>", answer))
    if turn.tool_format and turn.mode != "none":
        call = Calls(grammar, turn.tool_format.dialects[0], turn.tools, parallel=False).run()
        preamble = message("commentary") if turn.mode == "auto" and not turn.constraint else ""
        # An engine may not know that <|call|> ends a turn, and would mask it.
        endings.append(grammar.sequence(preamble, call, optional(grammar.sequence("<|call|>"))))
    return Expr(f"{message('analysis')} {grammar.choice(endings)}")
