"""GGUF files as people have them, where these differ from the converter's tiny models."""

import numpy as np
import pytest

from enginebay.backends.transformers import runtimes
from enginebay.backends.transformers.loop.arguments import read_arguments
from enginebay.backends.transformers.native.ops import Span
from enginebay.common.config.resolve import resolve
from enginebay.common.config.schema import ModelSpec
from enginebay.common.engine import Feature, PoolRequest
from enginebay.common.errors import NotServed
from tests.gguf_files import LLAMA_KEYS, byte_vocabulary, llama_tensors, write_gguf, write_llama

IDS = list(range(5, 25))
KEYS = {key.removeprefix("llama."): value for key, value in LLAMA_KEYS.items()}
YARN = {"rope.scaling.type": "yarn", "rope.scaling.factor": 32.0}
YARN |= {"rope.scaling.original_context_length": 16}


def write(path, architecture, keys, tensors):
    keys = {f"{architecture}.{key}": value for key, value in keys.items()}
    return write_gguf(path, architecture, keys | byte_vocabulary(), tensors)


def configure(file, *options, **engine_args):
    spec = ModelSpec(model=str(file), options=options, engine_args=engine_args)
    config = resolve(spec, "transformers")
    return config, read_arguments(config)


def logits(file, **engine_args):
    program = runtimes.load_generative(*configure(file, **engine_args)).runner.program
    return program.run([Span(IDS, 0, len(IDS), [0, 1])], "logits")


def write_bert(path, token_types):
    shapes = {"token_embd.weight": [259, 64], "position_embd.weight": [512, 64]}
    shapes |= {"token_embd_norm.weight": [64]}
    layer = {f"attn_{part}": [64, 64] for part in ("q", "k", "v", "output")}
    layer |= {"ffn_up": [96, 64], "ffn_down": [64, 96]}
    layer |= {"attn_output_norm": [64], "layer_output_norm": [64]}
    shapes |= {f"blk.{n}.{name}.weight": shape for n in range(2) for name, shape in layer.items()}
    rng = np.random.default_rng(0)
    tensors = {name: rng.normal(0, 0.3, shape) for name, shape in shapes.items()}
    keys = KEYS | {"attention.layer_norm_epsilon": 1e-5}
    return write(path, "bert", keys, tensors | {"token_types.weight": token_types})


def test_quantizing_leaves_xlm_rs_one_token_type_as_a_vector(tmp_path):
    row, request = np.linspace(-1, 1, 64), PoolRequest(output=Feature.EMBED, token_ids=IDS)
    files = write_bert(tmp_path / "a.gguf", row), write_bert(tmp_path / "b.gguf", row[None])
    vector, matrix = (runtimes.load_pooler(*configure(file)).forward([request]) for file in files)
    assert vector == matrix


def test_an_encoder_does_not_generate(tmp_path):
    with pytest.raises(NotServed, match="cannot generate"):
        configure(write_bert(tmp_path / "a.gguf", np.ones(64)), "task:generate")


def test_ministral_3_keeps_ropes_gain_at_1_and_sharpens_past_its_original_window(tmp_path):
    """One layer, so a token's logits depend on no query but its own."""
    keys = KEYS | YARN | {"block_count": 1}
    tensors = {name: t for name, t in llama_tensors().items() if not name.startswith("blk.1.")}
    own = {"rope.scaling.yarn_log_multiplier": 1.0, "attention.temperature_scale": 0.5}
    actual = logits(write(tmp_path / "own.gguf", "mistral3", keys | own, tensors))
    gain = 1 + 0.1 * np.log(32)  # A Llama's YaRN multiplies both queries and keys by this.
    for rows, sharpness in ((slice(16), 1), (slice(16, 20), 1 + 0.5 * np.log(2))):
        scaled = {"blk.0.attn_q.weight": tensors["blk.0.attn_q.weight"] * sharpness / gain**2}
        llama = write(tmp_path / f"{rows.stop}.gguf", "llama", keys, tensors | scaled)
        np.testing.assert_allclose(actual[rows], logits(llama)[rows], atol=1e-3)


@pytest.mark.parametrize(("kind", "cause"), [("llama3", "needs original"), ("su", "no su RoPE")])
def test_a_rope_setting_that_cannot_apply_is_named(tmp_path, kind, cause):
    with pytest.raises(NotServed, match=cause):
        logits(write_llama(tmp_path / "a.gguf"), rope_scaling={"rope_type": kind, "factor": 2})
