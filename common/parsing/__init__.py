"""Splits model output into content, reasoning and tool calls. Imports only the standard library.

    formats.py, names.py, detect.py     the table of formats, and how a row is chosen
    parser.py, harmony.py               the whole output: thinking block, then answer
    answer.py, calls.py                 text and sections of calls; one call
    json_values.py, literals.py, tagged.py     the value readers
    scanner.py                          the input, with hold-back

Readers are generators that yield when they need more input. Each therefore reads like a parser of
whole text, and there is no second code path for streams.
"""

from .detect import Formats, choose_formats
from .events import CallArguments, CallEnd, CallFailed, CallStart, Content, Event, Reasoning
from .formats import REASONING_FORMATS, TOOL_FORMATS
from .parser import OutputParser, starts_in_reasoning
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
