"""Reads a call's arguments as JSON.

json_values.py, literals.py, tagged.py, elements.py     one notation each
raw_values.py, spelling.py  the values and the tags of the last two
tools.py, schema.py         the tools on offer, and the repairs that their schemas allow
"""
