"""Splits model output into content, reasoning and tool calls. It needs only the standard library.

    parser.py, prefill.py       the whole output, and output that continues a prefill
    response_template.py        the same through transformers, for a format that has no row
    detect.py, sample.py        how a model's formats are chosen
    writing.py                  the other direction, for past calls in a prompt
    turn/, arguments/           the readers of its parts; the first uses the second
    stream/, formats/           what all readers share: their input and output, and the tables

Readers are generators that yield when they need more input. Each therefore reads like a parser of
whole text, and there is no second code path for streams.
"""

from .detect import Formats, choose_formats
from .formats.reasoning import REASONING_FORMATS
from .formats.syntax import ReasoningFormat, ToolFormat
from .formats.tool_calls import TOOL_FORMATS
from .parser import OutputParser, starts_in_reasoning
from .stream.events import CallArguments, CallEnd, CallFailed, CallStart, Content, Event, Reasoning
from .stream.whole import ToolCall, WholeCalls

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
