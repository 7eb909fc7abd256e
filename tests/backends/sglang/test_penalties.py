import math

import numpy as np
import pytest
import torch

from enginebay.backends.sglang.penalties import Row, apply_penalties
from enginebay.common.engine import Sampling

LOGITS = [4.0, -4.0, 2.0, 1.0, -math.inf]


def penalized(*rows):
    logits = torch.tensor([LOGITS] * len(rows))
    apply_penalties(
        logits,
        [
            Row(Sampling(**fields), np.array(prompt, np.int64), np.array(output, np.int64))
            for prompt, output, fields in rows
        ],
    )
    return logits


def test_each_row_of_a_batch_follows_its_own_request():
    assert penalized(
        ([0, 1, 1, 10**9], [2], {"repetition_penalty": 2}),
        ([0, 1], [2], {"repetition_penalty": 2, "repetition_window": 2}),
        ([0], [2, 2, 3], {"frequency_penalty": 3, "presence_penalty": 1}),
        ([], [0], {"repetition_penalty": 2, "presence_penalty": 1}),
        ([0], [1], {}),
    )[:, :4].tolist() == [
        [2, -8, 1, 1],
        [4, -8, 1, 1],
        [4, -4, -5, -3],
        [1, -4, 2, 1],
        [4, -4, 2, 1],
    ]


@pytest.mark.parametrize(
    ("output", "fields", "banned"),
    [
        ([1], {"min_tokens": 2, "stop_token_ids": (0, 3)}, [0, 3]),
        ([1, 1], {"min_tokens": 2, "stop_token_ids": (0, 3)}, []),
        ([1, 2], {"banned_sequences": ((1, 2, 0), (1, 3))}, [0]),
        ([2], {"banned_sequences": ((1, 2, 0),)}, []),
    ],
)
def test_bans_look_at_the_output_alone(output, fields, banned):
    row = penalized(([1], output, fields))[0, :4]
    assert (row < -1e20).nonzero().flatten().tolist() == banned


@pytest.mark.parametrize("penalty", [1e-45, 1e38, 1e300])
def test_extreme_values_leave_a_distribution_and_the_mask(penalty):
    fields = {"repetition_penalty": penalty, "frequency_penalty": -penalty}
    fields |= {"min_tokens": 9, "stop_token_ids": (0, 1, 2, 3, 4)}
    row = penalized(([0, 1], [2, 3, 4], fields))[0]
    assert (row / 1e-5).softmax(dim=0).isfinite().all()
    assert row[4] == -math.inf
