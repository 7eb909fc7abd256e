"""The scripted engine plays the last script in its prompt, so a script inside a thought is played
only by a request that continues from that thought."""

import pytest

from tests.harness import script
from tests.services.http.support import post, user

ANSWER = script("Four.")


def think(server, thought, budget, **fields):
    prompt = script(f"<think>{thought}</think>Unhurried.", interval=fields.pop("interval", 0))
    fields |= {"messages": user(prompt), "thinking_token_budget": budget, "logprobs": True}
    reply = post(server, "/v1/chat/completions", **fields)
    (choice,) = reply["choices"]
    spelled = "".join(entry["token"] for entry in choice["logprobs"]["content"])
    return choice, spelled, reply["usage"]


def count(server, text):
    return post(server, "/tokenize", prompt=text)["count"]


@pytest.mark.parametrize("interval", [0, 0.003])
def test_the_thought_is_closed_at_the_budget_and_the_answer_follows(server, interval):
    kept = f"{ANSWER} one two"
    choice, spelled, usage = think(server, f"{kept} three", count(server, kept), interval=interval)
    assert (choice["message"]["reasoning_content"], choice["message"]["content"]) == (kept, "Four.")
    assert spelled == f"<think>{kept}</think>Four."
    assert usage["completion_tokens"] == count(server, spelled) + 1
    assert (
        usage["prompt_tokens"]
        == think(server, f"{kept} three", -1, interval=interval)[2]["prompt_tokens"]
    )


def test_a_thought_within_the_budget_is_left_alone(server):
    choice, _, _ = think(server, "one two", 3)
    assert choice["message"]["content"] == "Unhurried."


def test_an_answer_with_no_thought_is_left_alone(server):
    fields = {"messages": user(script("No <think> here at all.")), "thinking_token_budget": 0}
    reply = post(server, "/v1/chat/completions", **fields)
    assert reply["choices"][0]["message"]["content"] == "No <think> here at all."


def test_the_closing_marker_counts_against_max_tokens(server):
    choice, spelled, _ = think(server, "one two three four", 2, max_tokens=4)
    assert (spelled, choice["finish_reason"]) == ("<think>one two</think>", "length")
