"""Compiles every kind of constraint to one neutral form: a Lark grammar for llguidance.

request.py, turn_request.py         what a request may ask for, and what must then be constrained
sandbox.py, worker.py               the cache, and the process in which everything below runs
compiler.py, turn.py                thinking block, answer and calls, put together and tried out
checks.py                           validation of the output, for what the grammar left out
schema/                             any JSON Schema, to one that a grammar can enforce
grammar/                            values, calls, GBNF and structural tags, as rules
"""

from .request import Constraint, ToolChoice

__all__ = ["Constraint", "ToolChoice"]
