"""From any JSON Schema to one that a grammar can enforce. Nothing here writes a grammar.

canonical.py                one form for every draft
schemas.py                  walks that form, and splits it into branches
loosening.py                leaves out what cannot be enforced
patterns.py, unique.py      which `pattern` and `uniqueItems` can be
"""
