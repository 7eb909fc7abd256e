"""Compiles every kind of constraint to one neutral form: a Lark grammar for llguidance.

request.py, turn_request.py         what a request may ask for, and what must then be constrained
sandbox.py, worker.py               the cache, and the process in which everything below runs
compiler.py, turn.py                thinking block, answer and calls, put together and tried out
canonical.py, loosening.py          any JSON Schema, to one that a grammar can enforce
checks.py                           validation of the output, for what the grammar left out
values.py, unique.py                JSON values
tool_calls.py, arguments.py         tool calls, in the syntax that the table of formats gives
gbnf.py, lexemes.py                 GBNF, and its translation
structural_tag.py                   xgrammar's structural tags
schemas.py, strings.py, grammar.py  JSON Schema and Lark helpers
"""

from .request import Constraint, ToolChoice

__all__ = ["Constraint", "ToolChoice"]
