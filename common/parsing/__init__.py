"""Splits model output into content, reasoning and tool calls. It needs only the standard library.

    formats.py, reasoning_formats.py    the tables of formats; syntax.py explains their columns
    names.py, detect.py, sample.py      how a row is chosen
    parser.py, harmony.py, channels.py  the whole output: reasoning, then the answer
    answer.py, code_spans.py            text with sections of calls, and examples of calls in code
    call_reader.py, tools.py            one call, and the repairs that its tool's schema allows
    json_values.py, literals.py, tagged.py, elements.py     arguments, in each notation
    scanner.py, spelling.py             the input, with hold-back
    writing.py                          the other direction, for past calls in a prompt

Readers are generators that yield when they need more input. Each therefore reads like a parser of
whole text, and there is no second code path for streams.
"""

from .detect import Formats, choose_formats
from .events import CallArguments, CallEnd, CallFailed, CallStart, Content, Event, Reasoning
from .formats import TOOL_FORMATS
from .parser import OutputParser, starts_in_reasoning
from .reasoning_formats import REASONING_FORMATS
from .syntax import ReasoningFormat, ToolFormat
from .whole import ToolCall, WholeCalls

__all__ = [
    "REASONING_FORMATS",
    "TOOL_FORMATS",
    "CallArguments",
    "CallEnd",
    "CallFailed",
    "CallStart",
    "Content",
    "Event",
    "Formats",
    "OutputParser",
    "Reasoning",
    "ReasoningFormat",
    "ToolCall",
    "ToolFormat",
    "WholeCalls",
    "choose_formats",
    "starts_in_reasoning",
]
