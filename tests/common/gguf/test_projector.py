"""A projector that would not be served faithfully is handed over, and a wrong one is named."""

import importlib.metadata

import numpy as np
import pytest

from enginebay.common.config.resolve import resolve
from enginebay.common.config.revision import Revision
from enginebay.common.config.schema import ModelSpec
from enginebay.common.errors import LoadError, NotServed
from tests.gguf_files import write_gguf, write_llama

KEYS = {
    "clip.has_vision_encoder": True,
    "clip.projector_type": "idefics3",
    "clip.use_gelu": True,
    "clip.vision.projection_dim": 64,
    "clip.vision.image_size": 32,
    "clip.vision.patch_size": 8,
    "clip.vision.embedding_length": 16,
    "clip.vision.feed_forward_length": 24,
    "clip.vision.block_count": 1,
    "clip.vision.attention.head_count": 2,
    "clip.vision.attention.layer_norm_epsilon": 1e-6,
    "clip.vision.projector.scale_factor": 2,
    "clip.vision.image_mean": [0.5] * 3,
    "clip.vision.image_std": [0.5] * 3,
}
SHAPES = {
    **{f"v.blk.0.attn_{kind}.weight": (16, 16) for kind in ("q", "k", "v", "out")},
    **{f"v.{norm}.weight": (16,) for norm in ("blk.0.ln1", "blk.0.ln2", "post_ln")},
    **{"v.blk.0.ffn_up.weight": (24, 16), "v.blk.0.ffn_down.weight": (16, 24)},
    **{"v.patch_embd.weight": (16, 3, 8, 8), "v.position_embd.weight": (16, 16)},
    "mm.model.fc.weight": (64, 64),
}


def load(folder, keys=None, shapes=None, name="mmproj.gguf"):
    """A tiny Llama with a projector that has these keys and shapes changed. None removes one."""
    keys = {key: value for key, value in (KEYS | (keys or {})).items() if value is not None}
    tensors = {key: np.ones(shape) for key, shape in (SHAPES | (shapes or {})).items() if shape}
    write_gguf(folder / "mmproj.gguf", "clip", keys, tensors)
    write_llama(folder / "model.gguf")
    spec = ModelSpec(model="model.gguf", models_dir=str(folder), fields={"mmproj": name})
    return resolve(spec, "transformers")


@pytest.mark.parametrize(
    ("keys", "shapes", "cause"),
    [
        ({"clip.projector_type": "pixtral"}, {}, "of the type 'pixtral'"),
        ({"clip.projector_type": None}, {}, "of the type None"),
        ({"clip.has_audio_encoder": True}, {}, "for audio"),
        ({"clip.projector_type": "gemma3"}, {}, "gemma3 projector on a llama model"),
        ({"clip.use_gelu": None}, {}, "this activation"),
        ({"clip.vision.feature_layer": [0]}, {}, "the key 'clip.vision.feature_layer'"),
        ({}, {"v.class_embd": (16,)}, "the tensor 'v.class_embd'"),
    ],
)
def test_what_is_not_covered_is_handed_over_by_name(tmp_path, keys, shapes, cause):
    with pytest.raises(NotServed, match=cause):
        load(tmp_path, keys, shapes)


def test_without_torch_it_is_handed_over(tmp_path, monkeypatch):
    monkeypatch.setattr(importlib.metadata, "distributions", lambda name: iter(()))
    with pytest.raises(NotServed, match="needs torch"):
        load(tmp_path)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        (
            {"keys": {"clip.vision.projection_dim": 96}},
            "mmproj.gguf is the projector of a model 96",
        ),
        ({"keys": {"clip.vision.patch_size": 0}}, "mmproj.gguf is damaged: clip.vision.patch_size"),
        ({"shapes": {"v.blk.0.ln2.weight": None}}, "lacks the tensor v.blk.0.ln2"),
        ({"name": "model.gguf"}, "model.gguf, which is no projector"),
        ({"name": "absent.gguf"}, "absent.gguf does not exist"),
    ],
)
def test_a_wrong_file_fails_the_load_by_name(tmp_path, changes, cause):
    with pytest.raises(LoadError, match=cause) as raised:
        load(tmp_path, **changes)
    assert not isinstance(raised.value, NotServed)


def test_an_older_file_has_the_names_of_its_mlp_swapped(tmp_path):
    up, down = "v.blk.0.ffn_up.weight", "v.blk.0.ffn_down.weight"
    assert load(tmp_path).checkpoint.projector.names[up].endswith("fc1.weight")
    older = load(tmp_path, shapes={up: SHAPES[down], down: SHAPES[up]})
    assert older.checkpoint.projector.names[up].endswith("fc2.weight")


def test_the_projector_is_part_of_the_models_revision(tmp_path):
    revision = Revision(load(tmp_path))
    (tmp_path / "mmproj.gguf").unlink()
    assert revision.find_changed() == tmp_path / "mmproj.gguf"
