import numpy as np
import pytest
from transformers import LlamaConfig
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from enginebay.backends.transformers.native.ops.rope import rope_frequencies

ORIGINAL = {"original_max_position_embeddings": 512}
YARN = ORIGINAL | {"rope_type": "yarn", "factor": 8.0}
LONGROPE = ORIGINAL | {"rope_type": "longrope", "partial_rotary_factor": 0.25}
LONGROPE |= {"short_factor": [1.0, 1.5] * 4, "long_factor": [2.0, 9.0] * 4}


@pytest.mark.parametrize("length", [100, 4000])
@pytest.mark.parametrize(
    "rope",
    [
        {"rope_type": "linear", "factor": 4.0, "partial_rotary_factor": 0.5},
        {"rope_type": "proportional", "partial_rotary_factor": 0.25},
        YARN | {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0},
        YARN,
        YARN | {"truncate": False, "beta_fast": 16.0, "beta_slow": 2.0, "attention_factor": 1.1},
        YARN | {"mscale": 1.0, "mscale_all_dim": 0.7},
        LONGROPE,
        LONGROPE | {"attention_factor": 1.0},
    ],
)
def test_frequencies_equal_those_of_transformers(rope, length):
    rope = rope | {"rope_theta": 50000.0}
    config = LlamaConfig(head_dim=64, max_position_embeddings=4096, rope_parameters=dict(rope))
    wanted, wanted_gain = ROPE_INIT_FUNCTIONS[rope["rope_type"]](config, seq_len=length)
    frequencies, gain = rope_frequencies(rope, 64, 4096, is_long=length > 512)
    np.testing.assert_allclose(frequencies, wanted.numpy(), rtol=1e-6, strict=True)
    assert gain == pytest.approx(wanted_gain)
