import gzip
import hashlib
import io
import json
import os
import subprocess
import tarfile

import pytest

from scripts.image import write_image
from tests.frontend.frontend import LOCALAI_BIN, Site

LONG_NAME = "é" * 90 + ".txt"


@pytest.fixture
def folder(tmp_path):
    (folder := tmp_path / "a backend").mkdir()
    (folder / ".hidden").mkdir(0o700)
    (folder / ".hidden" / LONG_NAME).write_text("hello")
    (folder / ".hidden" / LONG_NAME).chmod(0o600)
    (folder / "link").symlink_to(f".hidden/{LONG_NAME}")
    (folder / "run.sh").write_text('#!/bin/sh\ncat "$(dirname "$0")/link"\n')
    (folder / "run.sh").chmod(0o700)
    return folder


@pytest.fixture
def archive(folder, tmp_path):
    write_image(folder, tmp_path / "backend.tar")
    return tmp_path / "backend.tar"


def digest(content):
    return f"sha256:{hashlib.sha256(content).hexdigest()}"


def test_both_indexes_lead_to_the_folder_as_every_user_may_read_it(archive):
    with tarfile.open(archive) as tar:
        files = {entry.name: tar.extractfile(entry).read() for entry in tar}

    def blob(descriptor):
        content = files["blobs/" + descriptor["digest"].replace(":", "/")]
        assert (digest(content), len(content)) == (descriptor["digest"], descriptor["size"])
        return content

    (image,) = json.loads(files["index.json"])["manifests"]
    manifest = json.loads(blob(image))
    config, (layer,) = blob(manifest["config"]), map(blob, manifest["layers"])
    assert json.loads(config)["rootfs"]["diff_ids"] == [digest(gzip.decompress(layer))]
    (for_docker,) = json.loads(files["manifest.json"])
    assert [files[name] for name in (for_docker["Config"], *for_docker["Layers"])] == [
        config,
        layer,
    ]
    with tarfile.open(fileobj=io.BytesIO(layer)) as tar:
        assert {entry.name: (entry.mode, entry.linkname) for entry in tar} == {
            ".hidden": (0o755, ""),
            f".hidden/{LONG_NAME}": (0o644, ""),
            "link": (0o755, f".hidden/{LONG_NAME}"),
            "run.sh": (0o755, ""),
        }


def test_the_same_files_give_the_same_bytes(folder, archive):
    before = archive.read_bytes()
    os.utime(folder / "run.sh", (1e9, 1e9))
    write_image(folder, archive)
    assert archive.read_bytes() == before


def test_a_failure_leaves_the_last_archive_and_nothing_else(archive, tmp_path):
    before = archive.read_bytes(), sorted(tmp_path.iterdir())
    with pytest.raises(FileNotFoundError):
        write_image(tmp_path / "absent", archive)
    assert (archive.read_bytes(), sorted(tmp_path.iterdir())) == before


@pytest.mark.skipif(not LOCALAI_BIN, reason="LOCALAI_BIN is not set")
def test_localai_installs_it_under_the_archives_name(archive, tmp_path):
    site = Site(tmp_path / "site")
    site.command("backends", "install", f"ocifile://{archive}", check=True)
    assert subprocess.check_output([site.backends / "backend" / "run.sh"]) == b"hello"
