"""The parser's labelled cases behind LocalAI: streamed or not, each call once, and no markup."""

import pytest

from tests.checkpoints import GRANITE
from tests.common.parsing.support import CASES, SLIPS
from tests.harness import script

# It ends the prompt as each case's own template would.
TEMPLATE = "{% for message in messages %}{{ message.content }}{% endfor %}\n{{ tail }}"
PARSERS = ("tool_parser", "reasoning_parser")


def model_of(case):
    return "-".join(case[key] or "none" for key in PARSERS)


@pytest.fixture(scope="module")
def localai(site):
    site.register_scripted()
    for case in CASES + SLIPS:
        options = [f"{key}:{case[key]}" for key in PARSERS if case[key]]
        options.append(f"chat_template:{TEMPLATE}")
        site.add_model(model_of(case), "scripted", GRANITE, options=options)
    with site.run() as localai:
        yield localai


@pytest.mark.parametrize("case", sorted(CASES + SLIPS, key=model_of), ids=lambda case: case["id"])
def test_case(localai, case):
    fields = {"metadata": {"tail": case["prompt_tail"]}}
    fields |= {"tools": case["tools"]} if case["tools"] else {}
    expect = case["expect"]
    content = expect["content"]
    # The cases do not say how a turn ended. These end normally, so there must be an answer.
    if not (content or expect["tool_calls"]) and case["output"].strip() == expect["reasoning"]:
        content = expect["reasoning"]
    for stream in (False, True):
        prompt = script(case["output"], interval=0.001)
        turn = localai.chat(model_of(case), prompt, stream=stream, **fields)
        assert turn.calls == [(call["name"], call["arguments"]) for call in expect["tool_calls"]]
        assert turn.content.strip() == content
        assert turn.reasoning.strip() == expect["reasoning"]
