import pytest
from huggingface_hub import constants

from enginebay.common.config.hub import locate
from enginebay.common.errors import LoadError
from tests.checkpoints import SMOLLM


def test_a_cache_that_cannot_be_written_is_named(tmp_path, monkeypatch):
    (tmp_path / "file").touch()  # Permissions would not stop root, but a file in the way does.
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "file" / "hub"))
    with pytest.raises(LoadError, match=r"file/hub cannot be written: Not a directory.*HF_HOME"):
        locate(SMOLLM, weights=False)


def test_a_writable_cache_is_not_blamed(tmp_path, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    with pytest.raises(LoadError, match="check the name, the network"):
        locate(SMOLLM, weights=False)
