"""A coverage-guided fuzzer for the parser. It is not part of `make test`.

    pip install atheris
    python -m tests.common.parsing.fuzz -max_total_time=120

A byte of input is an ASCII character, or from 128 up one of the format's own fragments.
"""

import sys
from functools import cache

from enginebay.common.parsing import REASONING_FORMATS, TOOL_FORMATS
from enginebay.common.parsing.formats.syntax import Tagged, for_prompt, pieces
from tests.common.parsing.support import DIALECTS, collect, make_parser, random_chunks, render

_CALL = ("forecast", {"town": "Oslo", "days": [3, {"a": None}]})
_COMMON = ('{"name": ', '"save"', '"arguments": ', "clock", "text", "days", "\\u", "\\ud800", "🦉")
_HARMONY = ("<|start|>assistant", "<|end|>", "<|channel|>final<|message|>", "<|channel|>analysis")


@cache
def fragments(name, reasoning):
    found = [*_COMMON, "```", *"{}[](),:=\"'`\\ \n", *(_HARMONY if name == "harmony" else ())]
    for dialect in [dialect for owner, dialect in DIALECTS.values() if owner == name]:
        call = render(dialect, [_CALL])
        found += [call, *call.partition("Oslo")[::2], *call.partition("town")[::2]]
        found += pieces(dialect.open + dialect.head + dialect.tail + dialect.close)
        if isinstance(tags := dialect.arguments, Tagged):
            found += [tags.before.format(key="days", string="false", type="number"), tags.after]
    if reasoning:
        row = for_prompt(REASONING_FORMATS[reasoning], "")
        found += [marker for block in row.blocks for marker in (block.open, *block.close)]
        found += [marker for pair in row.wrappers for marker in pair]
    return found


def check(name, reasoning, text, seed):
    """Nothing raises, chunking changes nothing, and text that holds no call is never lost."""
    whole = collect(make_parser(name, reasoning), [text])
    for chunks in (text, random_chunks(text, seed)):
        assert collect(make_parser(name, reasoning), chunks) == whole, (name, reasoning, text)
    if not whole.calls and not reasoning and name != "harmony":
        assert whole.content == text, (name, text)


def run_one(data):
    if len(data) < 3:
        return
    names, reasonings = list(TOOL_FORMATS), [None] * 8 + list(REASONING_FORMATS)
    name, reasoning = names[data[0] % len(names)], reasonings[data[1] % len(reasonings)]
    parts = fragments(name, reasoning)
    text = "".join(chr(byte) if byte < 128 else parts[byte % len(parts)] for byte in data[3:])
    check(name, reasoning, text, data[2])


if __name__ == "__main__":
    import atheris

    atheris.instrument_all()
    atheris.Setup([sys.argv[0], "-max_len=32", "-len_control=0", *sys.argv[1:]], run_one)
    atheris.Fuzz()
