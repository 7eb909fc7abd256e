"""Writes each kind of constraint in llguidance's Lark.

writer.py                   the writer of rules, and llguidance's limits
values.py, strings.py       JSON values, and strings without quotes
tool_calls.py, arguments.py tool calls, in the syntax that the table of formats gives
gbnf.py, lexemes.py         GBNF, and its translation
lark_input.py               a caller's own Lark, as GBNF
structural_tag.py           xgrammar's structural tags
"""
