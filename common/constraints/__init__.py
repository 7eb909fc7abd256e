"""Compiles every kind of constraint to one neutral form: a Lark grammar for llguidance.

request.py                  what a request may ask for
compiler.py, turn.py        thinking block, answer and calls, put together and validated
calls.py, arguments.py      tool calls, in the syntax that the table of formats gives
gbnf.py, lexemes.py         GBNF, and its translation
structural_tag.py           xgrammar's structural tags
schemas.py, grammar.py      JSON Schema and Lark helpers
"""

from .compiler import GrammarCompiler
from .request import Constraint, ToolChoice

__all__ = ["Constraint", "GrammarCompiler", "ToolChoice"]
