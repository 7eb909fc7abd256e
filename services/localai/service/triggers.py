"""`function.grammar.triggers`: the model writes freely until it begins a call."""

import json
import re
from collections.abc import Sequence

from ....common.constraints import Constraint


def wait_for_triggers(grammar: Constraint, words: Sequence[str], has_tools: bool) -> Constraint:
    """Any other grammar, such as a response format's, holds from the first token.

    LocalAI's grammar for calls is what follows the word, unless the YAML's `prefix` put it there.
    """
    tags = []
    for word in words:
        literal = re.escape(json.dumps(word, ensure_ascii=False)[1:-1])
        rest, has_word = re.subn(rf'(?m)^(root\s*::=\s*"){literal}', r"\1", grammar.source)
        if has_word or has_tools:
            parts = [{"type": "regex", "pattern": r"[ \n]?"}] * (not has_word)
            parts.append({"type": "grammar", "grammar": rest})
            tags.append(
                {"begin": word, "content": {"type": "sequence", "elements": parts}, "end": ""}
            )
    if not tags:
        return grammar
    lazy = {"type": "triggered_tags", "triggers": [tag["begin"] for tag in tags], "tags": tags}
    return Constraint("structural_tag", json.dumps({"format": lazy | {"stop_after_first": True}}))
