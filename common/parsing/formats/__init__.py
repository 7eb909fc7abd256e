"""The tables of formats, which are only data.

syntax.py                   the columns of a row
tool_calls.py, reasoning.py the rows
names.py                    other engines' names for them
"""
