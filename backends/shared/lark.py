"""Hands a Lark grammar to an engine whose llguidance back end also takes GBNF."""


def mark_as_lark(grammar: str) -> str:
    """llguidance guesses the dialect, and takes `?start:` or `start[lazy]:` for GBNF."""
    return "%llguidance {}\n" + grammar
