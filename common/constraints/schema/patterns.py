"""Which regular expressions llguidance can enforce."""

import re

from llguidance import LLMatcher

from ...errors import InvalidRequest

# llguidance's time is quadratic in a run of optional items: 30,000 of them take 17 seconds.
MAX_REPEATS = 4096
_REGEX_TOKEN = re.compile(r"\\.|\[\^?(?:\\.|[^\]\\])*\]|\(\?<?[=!]|.", re.DOTALL)


def check_repeats(pattern: str) -> None:
    if pattern.count("?") + pattern.count("*") + pattern.count("{") > MAX_REPEATS:
        raise InvalidRequest(f"the regex has more than {MAX_REPEATS} repetitions; shorten it")


def is_regular(pattern: str) -> bool:
    grammar = LLMatcher.grammar_from_json_schema({"type": "string", "pattern": pattern})
    return not LLMatcher.validate_grammar(grammar)


def without_assertions(pattern: str) -> str:
    """Leaves out word boundaries, lookaheads and lookbehinds, which only ever rule text out."""
    kept: list[str] = []
    depth = 0  # Of parentheses, inside an assertion.
    for token in _REGEX_TOKEN.findall(pattern):
        if depth or token.startswith("(?"):
            depth += token.startswith("(") - (token == ")")
        elif token not in (r"\b", r"\B"):
            kept.append(token)
    return "".join(kept)
