from concurrent.futures import ThreadPoolExecutor

import pytest

from enginebay.services.localai import backend_pb2 as pb
from tests.conformance.conftest import CONTEXT
from tests.harness import Code, chat, raw, refused

COUNTING = "1, 2, 3, 4, 5,"
PROMPTS = [
    "The capital of France is",
    "def fibonacci(n):",
    "Once upon a time, " * 9,
    "Café ☕ 東京",
]


def test_greedy_output_is_that_of_transformers_alone_and_in_a_batch(smollm, reference):
    expected = [reference.decode(reference.generate(reference.encode(p), 12)) for p in PROMPTS]
    expected = [text.replace("\ufffd", "?") for text in expected]
    assert smollm.predict(raw(PROMPTS[0], Tokens=12)).message == expected[0]
    with ThreadPoolExecutor(len(PROMPTS)) as pool:
        answers = pool.map(lambda prompt: smollm.stream(raw(prompt, Tokens=12)), PROMPTS)
    assert [answer.message for answer in answers] == expected


def test_a_chat_ends_at_the_end_of_its_turn_with_counts_and_timings(smollm, reference):
    question = "What is the capital of France?"
    prompt_ids = reference.encode_chat(question)
    output_ids = reference.generate(prompt_ids, 40)
    assert output_ids[-1] == reference.tokenizer.eos_token_id
    for answer in (smollm.predict(chat(question)), smollm.stream(chat(question))):
        assert answer.message == reference.decode(output_ids)
        assert (answer.prompt_tokens, answer.tokens) == (len(prompt_ids), len(output_ids))
        assert answer.replies[-1].timing_prompt_processing > 0
        assert answer.replies[-1].timing_token_generation > 0
    assert len(answer.replies) > 2

    endless = smollm.predict(chat(question, IgnoreEOS=True, Tokens=len(output_ids) + 2))
    assert endless.tokens == len(output_ids) + 2
    stopped = smollm.predict(chat(question, IgnoreEOS=True, StopPrompts=["<|im_end|>"]))
    assert (stopped.message, stopped.tokens) == (answer.message, answer.tokens)


@pytest.mark.parametrize("tokens", [0, 10**6])
def test_no_limit_and_an_oversized_one_both_run_to_the_end_of_the_context(smollm, tokens):
    answer = smollm.predict(raw(" the" * (CONTEXT - 5), Tokens=tokens, IgnoreEOS=True))
    assert (answer.prompt_tokens, answer.tokens) == (CONTEXT - 5, 5)


def test_a_prompt_that_fills_the_context_is_refused(smollm):
    assert smollm.predict(raw(" the" * (CONTEXT - 1))).tokens == 1
    with refused(Code.INVALID_ARGUMENT, "prompt", str(CONTEXT)):
        smollm.predict(raw(" the" * CONTEXT))


def test_a_stop_string_matches_across_tokens_and_is_left_out(smollm):
    answer = smollm.stream(raw(COUNTING, Tokens=30, StopPrompts=["never", "7, 8"]))
    assert answer.message == " 6, "
    assert answer.tokens == 8


def test_logprobs_are_the_models_own_with_alternatives(smollm, reference):
    options = raw(PROMPTS[0], Tokens=4, Temperature=0.7, TopK=5, Logprobs=3, TopLogprobs=3)
    answer = smollm.stream(options)
    token_ids = [entry["id"] for entry in answer.logprobs]
    rows = reference.logits(reference.encode(PROMPTS[0]), token_ids).log_softmax(-1)
    assert b"".join(bytes(entry["bytes"]) for entry in answer.logprobs).decode() == answer.message
    for entry, row in zip(answer.logprobs, rows, strict=True):
        best = row.topk(3)
        assert entry["logprob"] == pytest.approx(row[entry["id"]].item(), abs=2e-3)
        assert [top["id"] for top in entry["top_logprobs"]] == best.indices.tolist()
        assert [top["logprob"] for top in entry["top_logprobs"]] == pytest.approx(
            best.values.tolist(), abs=2e-3
        )


def test_tokenize_and_detokenize_agree_with_the_tokenizer(smollm, reference):
    tokens = smollm.call("TokenizeString", raw(PROMPTS[3])).tokens
    assert list(tokens) == reference.encode(PROMPTS[3])
    assert smollm.call("Detokenize", pb.DetokenizeRequest(tokens=tokens)).content == PROMPTS[3]
