"""The scripted engine plays the last script in its prompt, so a script inside a thought is played
only by a request that continues from that thought."""

import pytest

from tests.conformance.test_media import picture
from tests.harness import script
from tests.services.http.support import post, run_http, user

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


@pytest.mark.long
def test_on_a_real_engine_the_answer_continues_the_same_tokens(tmp_path):
    from tests.tiny_models import build_qwen_vl

    def chat(content, **fields):
        messages = [*user(content), {"role": "assistant", "content": "<think>"}]
        prompt = {"messages": messages, "continue_final_message": True}
        fields |= {"thinking_token_budget": 3, "logprobs": True, "temperature": 0, "min_tokens": 4}
        (choice,) = post(server, "/v1/chat/completions", **prompt, **fields)["choices"]
        return choice, post(server, "/tokenize", **prompt)["tokens"]

    arguments = "--model", build_qwen_vl(tmp_path), "-o", "reasoning_format=think"
    with run_http(*arguments, engine="transformers") as server:
        closer = post(server, "/tokenize", prompt="</think>", add_special_tokens=False)["tokens"]
        choice, prompt = chat("Hi", max_tokens=3 + len(closer) + 2)
        *thought, first, second = choice["logprobs"]["content"]
        assert [entry["id"] for entry in thought[3:]] == closer
        fields = {"max_tokens": 2, "logprobs": 0, "temperature": 0}
        prompt += [entry["id"] for entry in thought]
        (plain,) = post(server, "/v1/completions", prompt=prompt, **fields)["choices"]
        expected = plain["logprobs"]["token_logprobs"]
        assert [first["logprob"], second["logprob"]] == pytest.approx(expected, abs=1e-3)

        image = {"type": "image_url", "image_url": picture("red")}
        choice, _ = chat([image], max_tokens=40, structured_outputs={"choice": ["C++", "St. Ives"]})
        assert choice["message"]["content"] in ("C++", "St. Ives")
