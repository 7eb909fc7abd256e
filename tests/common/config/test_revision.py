import os

import pytest
from msgspec.structs import replace

from enginebay.common.config.resolve import UNREAD
from enginebay.common.config.revision import Revision
from enginebay.common.config.schema import LoraAdapter, ModelConfig

WEIGHTS = ["model/model.safetensors", "model/2_Dense/pytorch_model.bin", "lora/a.safetensors"]
OTHERS = ["model/config.json", "model/1_Pooling/config.json", "tokenizer/vocab.txt"]
UNRELATED = ["model/README.md", "model/log.txt", "model/checkpoint-5/model.safetensors"]


def watch(model, tokenizer=None, adapters=()):
    return Revision(
        ModelConfig(
            **dict.fromkeys(("engine", "identity", "name"), ""),
            checkpoint=replace(UNREAD, path=str(model)),
            tokenizer_path=str(tokenizer or model),
            adapters=tuple(LoraAdapter("a", str(path)) for path in adapters),
        )
    )


def overwrite(path):
    """As `cp -p` from a reproducible image does: neither the size nor the mtime changes."""
    before = path.stat()
    while path.stat().st_ctime_ns == before.st_ctime_ns:  # The kernel's clock moves in ticks.
        path.write_text("new")
        os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


@pytest.fixture
def revision(tmp_path):
    for name in WEIGHTS + OTHERS + UNRELATED:
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text("{ }")
    return watch(tmp_path / "model", tmp_path / "tokenizer", [tmp_path / "lora"])


@pytest.mark.parametrize("name", WEIGHTS + OTHERS + UNRELATED)
def test_a_file_that_is_overwritten(revision, tmp_path, name):
    overwrite(path := tmp_path / name)
    assert revision.find_changed() == (None if name in UNRELATED else path)
    assert revision.find_overwritten() == (path if name in WEIGHTS else None)


@pytest.mark.parametrize("name", [*WEIGHTS, *OTHERS, "model/adapter_config.json"])
def test_a_file_that_is_replaced_or_added_leaves_the_mapped_weights_alone(revision, tmp_path, name):
    (tmp_path / "draft").write_text("new")
    path = (tmp_path / "draft").replace(tmp_path / name)
    assert (revision.find_changed(), revision.find_overwritten()) == (path, None)


def test_weights_count_wherever_the_config_puts_them(tmp_path):
    (path := tmp_path / "a/b/c.safetensors").parent.mkdir(parents=True)
    path.write_text("old")
    (tmp_path / "config.json").write_text('{"transformers_weights": "a/b/c.safetensors"}')
    revision = watch(tmp_path)
    overwrite(path)
    assert revision.find_overwritten() == path


def test_another_download_may_add_to_a_hub_snapshot(tmp_path):
    (snapshot := tmp_path / "snapshots" / "commit").mkdir(parents=True)
    revision = watch(snapshot)
    (tmp_path / "blob").write_text("old")
    (snapshot / "model.safetensors").symlink_to(tmp_path / "blob")
    assert revision.find_changed() is None


def test_weights_are_followed_to_their_new_name(revision, tmp_path):
    moved = (tmp_path / WEIGHTS[0]).rename(tmp_path / "backup")
    assert revision.find_overwritten() is None
    moved.write_text("longer")
    assert revision.find_overwritten() == tmp_path / WEIGHTS[0]


@pytest.mark.parametrize(
    "names", [["m[1].gguf"], ["blob"], ["m-00001-of-00002.gguf", "m-00002-of-00002.gguf"]]
)
def test_a_gguf_model_is_its_own_parts_and_not_its_neighbours(tmp_path, names):
    for name in [*names, "other.gguf"]:
        (tmp_path / name).write_text("old")
    revision = watch(tmp_path / names[0])
    overwrite(tmp_path / "other.gguf")
    assert revision.find_changed() is None
    overwrite(tmp_path / names[-1])
    assert revision.find_overwritten() == tmp_path / names[-1]
