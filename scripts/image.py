"""Writes a folder as a container image of one layer, with no Docker daemon.

The archive is an OCI image layout, which skopeo and crane push. It also has the manifest.json of
`docker save`, since that is the only index that LocalAI's `ocifile://` reads. The same folder
always gives the same bytes.
"""

import argparse
import gzip
import hashlib
import io
import json
import platform
import tarfile
import tempfile
from pathlib import Path
from typing import IO, Any

MEDIA_TYPE = "application/vnd.oci.image."
ARCHITECTURES = {"x86_64": "amd64", "aarch64": "arm64"}
# gzip's higher levels are much slower on gigabytes of libraries, and save little.
COMPRESSION = 3


def write_image(folder: Path, archive: Path) -> None:
    draft = archive.with_name(f".{archive.name}.draft")
    try:
        with tempfile.TemporaryFile(dir=archive.parent) as layer, tarfile.open(draft, "w") as tar:
            _add_image(tar, layer, _write_layer(folder, layer), f"{archive.stem}:latest")
        draft.replace(archive)
    finally:
        draft.unlink(missing_ok=True)


def _write_layer(folder: Path, layer: IO[bytes]) -> str:
    """Returns the digest of the layer before compression, by which an image's config names it."""
    with (
        gzip.GzipFile("", "wb", COMPRESSION, layer, mtime=0) as compressed,
        tarfile.open(fileobj=compressed, mode="w") as tar,
    ):
        for path in sorted(folder.iterdir()):
            tar.add(path, path.name, filter=_without_owner_or_time)
    layer.seek(0)
    with gzip.GzipFile(fileobj=layer, mode="rb") as plain:
        return _digest(plain)


def _without_owner_or_time(entry: tarfile.TarInfo) -> tarfile.TarInfo:
    """Every user may read the files, whatever the builder's umask was."""
    entry.mode = 0o755 if entry.mode & 0o100 else 0o644
    entry.uid = entry.gid = entry.mtime = 0
    entry.uname = entry.gname = ""
    return entry


def _add_image(tar: tarfile.TarFile, layer_file: IO[bytes], diff_id: str, tag: str) -> None:
    machine = platform.machine()
    system = {"architecture": ARCHITECTURES.get(machine, machine), "os": "linux"}
    rootfs = {"type": "layers", "diff_ids": [diff_id]}
    layer = _add_blob(tar, "layer.v1.tar+gzip", layer_file)
    config = _add_blob(tar, "config.v1+json", _json(system | {"config": {}, "rootfs": rootfs}))
    manifest = {"schemaVersion": 2, "mediaType": f"{MEDIA_TYPE}manifest.v1+json"}
    manifest |= {"config": config, "layers": [layer]}
    image = _add_blob(tar, "manifest.v1+json", _json(manifest))

    _add(tar, "oci-layout", _json({"imageLayoutVersion": "1.0.0"}))
    _add(
        tar, "index.json", _json({"schemaVersion": 2, "manifests": [image | {"platform": system}]})
    )
    for_docker = {"Config": _blob_path(config), "RepoTags": [tag], "Layers": [_blob_path(layer)]}
    _add(tar, "manifest.json", _json([for_docker]))


def _add_blob(tar: tarfile.TarFile, kind: str, content: IO[bytes]) -> dict[str, Any]:
    """Returns the blob's descriptor."""
    content.seek(0)
    descriptor = {"mediaType": MEDIA_TYPE + kind, "digest": _digest(content)}
    return descriptor | {"size": _add(tar, _blob_path(descriptor), content)}


def _add(tar: tarfile.TarFile, name: str, content: IO[bytes]) -> int:
    entry = tarfile.TarInfo(name)
    entry.size = content.seek(0, io.SEEK_END)
    content.seek(0)
    tar.addfile(entry, content)
    return entry.size


def _blob_path(descriptor: dict[str, Any]) -> str:
    return f"blobs/{descriptor['digest'].replace(':', '/')}"


def _digest(content: Any) -> str:
    return f"sha256:{hashlib.file_digest(content, 'sha256').hexdigest()}"


def _json(value: object) -> io.BytesIO:
    return io.BytesIO(json.dumps(value).encode())


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m scripts.image", description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("archive", type=Path)
    args = parser.parse_args()
    write_image(args.folder, args.archive)
