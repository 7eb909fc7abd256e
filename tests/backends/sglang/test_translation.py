import msgspec
import pytest

from enginebay.backends.sglang.errors import from_status
from enginebay.backends.sglang.sampling import (
    PENALTIES_KEY,
    logprob_fields,
    read_step,
    sampling_params,
)
from enginebay.common.engine import PromptInfo, Sampling, Step, TokenLogprob
from enginebay.common.errors import EngineError, InvalidRequest, Overloaded


def test_penalties_that_sglang_gets_right_stay_on_its_fast_path():
    params = sampling_params(Sampling(frequency_penalty=2, presence_penalty=-1), None)
    assert (params["frequency_penalty"], params["presence_penalty"]) == (2, -1)
    assert "custom_params" not in params


@pytest.mark.parametrize(
    "sampling",
    [
        Sampling(repetition_penalty=1.1, frequency_penalty=0.5, logit_bias={1: 2.0}),
        Sampling(presence_penalty=-2.5),
        Sampling(min_tokens=2, stop_token_ids=(0,), frequency_penalty=0.5),
        Sampling(banned_sequences=((1, 2),)),
    ],
)
def test_other_penalties_are_applied_once_by_our_processor(sampling):
    params = sampling_params(sampling, None)
    assert msgspec.json.decode(params["custom_params"][PENALTIES_KEY], type=Sampling) == sampling
    assert not [key for key in params if key.endswith("penalty")]


@pytest.mark.parametrize(("start", "expected"), [(1, 0), (3, 2), (5, 4), (9, 4)])
def test_scoring_starts_one_position_early(start, expected):
    sampling = Sampling(prompt_logprobs=0, prompt_logprobs_start=start)
    assert logprob_fields(sampling, 5)["logprob_start_len"] == expected


def test_each_side_gets_its_own_number_of_alternatives():
    top = [(-0.1, 7, None), (-2.0, 8, None)]
    meta = {
        "prompt_tokens": 2,
        "cached_tokens": 0,
        "finish_reason": {"type": "length"},
        "input_token_logprobs": [(None, 1, None), (-3.0, 2, None)],
        "input_top_logprobs": [None, top],
        "output_token_logprobs": [(-2.0, 8, None)],
        "output_top_logprobs": [top],
    }
    sampling = Sampling(logprobs=1, prompt_logprobs=2)
    assert logprob_fields(sampling, 2)["top_logprobs_num"] == 2
    assert read_step({"output_ids": [8], "meta_info": meta}, sampling, is_first=True) == Step(
        [8],
        [TokenLogprob(8, -2.0, ((7, -0.1),))],
        PromptInfo(2, 0, [TokenLogprob(2, -3.0, ((7, -0.1), (8, -2.0)))]),
        "length",
    )


@pytest.mark.parametrize(
    ("status", "message", "kind"),
    [
        (400, "Failed to compile ebnf grammar", InvalidRequest),
        (500, "Grammar accept_token failed: too many items", InvalidRequest),
        (503, "The request queue is full.", Overloaded),
        (503, "The encoder did not answer", EngineError),
        (None, None, EngineError),
    ],
)
def test_errors_say_whose_fault_they_are(status, message, kind):
    assert type(from_status(status, message)) is kind
