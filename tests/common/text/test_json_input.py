"""JSON as JavaScript writes it after cutting a text in the middle of an emoji."""

import itertools
import json

from enginebay.common.chat.messages import PastCall, decode_arguments
from enginebay.common.constraints.schema import schemas
from enginebay.common.limits import Limits
from enginebay.common.text.json_input import read_json


def test_half_a_pair_is_replaced_and_nothing_else_is():
    pieces = r"\ud83d", r"\uDE00", r"\\", "ud83d", r"\u00e9", "é"
    for spelling in itertools.product(pieces, repeat=4):
        text = f'"{"".join(spelling)}"'
        expected = json.loads(text).encode("utf-16", "surrogatepass").decode("utf-16", "replace")
        assert read_json(text, "it", Limits()) == expected, text


def test_json_inside_json_may_hold_one_too():
    text = r'{"description": "Cut \ud83d"}'
    expected = {"description": "Cut \ufffd"}
    assert decode_arguments(PastCall("1", "f", text)) == schemas.load(text) == expected
