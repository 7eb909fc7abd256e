import os
from importlib import metadata

import pytest
import yaml

from enginebay.services.localai.registration.names import own_name
from scripts.bundle.variants import VARIANTS
from scripts.gallery import render_index
from scripts.image import write_image
from tests.frontend.frontend import LOCALAI_BIN, Site
from tests.harness import ROOT

REPOSITORY = "127.0.0.1:5000/team/images"
INDEX = {entry["name"]: entry for entry in yaml.safe_load(render_index(REPOSITORY))}


def test_the_index_names_exactly_the_images_that_a_release_pushes():
    workflow = yaml.safe_load((ROOT / ".github/workflows/release.yml").read_text())
    builds = workflow["jobs"]["image"]["strategy"]["matrix"]["include"]
    assert {build["variant"] for build in builds} == set(VARIANTS)
    assert all(build["name"] == own_name(build["engine"]) for build in builds)
    prefix = f"oci://{REPOSITORY}:{metadata.version('enginebay')}"
    pushed = {f"{prefix}-{build['variant']}-{build['name']}" for build in builds}
    assert {entry["uri"] for entry in INDEX.values() if "uri" in entry} == pushed


def test_each_kind_of_hardware_leads_to_an_image_of_the_same_engine():
    for entry in INDEX.values():
        for name in entry["capabilities"].values():
            assert INDEX[name]["uri"].endswith(name)
            assert INDEX[name]["alias"] == entry["alias"]


@pytest.mark.parametrize("repository", ["", "images", "https://host/a", "host/A", "host/a:tag"])
def test_what_is_not_a_repository_is_refused(repository):
    with pytest.raises(ValueError, match="REPOSITORY=HOST/PATH"):
        render_index(repository)


@pytest.mark.skipif(not LOCALAI_BIN, reason="LOCALAI_BIN is not set")
@pytest.mark.parametrize(
    ("name", "capability", "variant"),
    [
        ("enginebay", "default", "cpu"),
        ("enginebay", "intel", "cpu"),
        ("enginebay", "nvidia", "cuda12"),
        ("enginebay", "nvidia-cuda-13", "cuda13"),
        ("enginebay", "amd", "rocm"),
        ("enginebay-vllm", "nvidia-cuda-13", "cuda13"),
        ("enginebay-sglang", "default", None),
    ],
)
def test_localai_picks_the_variant_for_the_hardware(tmp_path, name, capability, variant):
    (folder := tmp_path / "backend").mkdir()
    (folder / "run.sh").touch()
    write_image(folder, archive := tmp_path / "backend.tar")
    site = Site(tmp_path / "site")
    # LocalAI reads a gallery file only from inside its backends folder.
    index = site.backends / "gallery.yaml"
    local = [e | {"uri": f"ocifile://{archive}"} if "uri" in e else e for e in INDEX.values()]
    index.write_text(yaml.safe_dump(local))
    site.env["LOCALAI_BACKEND_GALLERIES"] = f'[{{"name": "ours", "url": "file://{index}"}}]'
    site.env["LOCALAI_FORCE_META_BACKEND_CAPABILITY"] = capability

    result = site.command("backends", "install", name)
    installed = set(os.listdir(site.backends)) - {index.name}
    assert installed == ({name, f"{variant}-{name}"} if variant else set()), result.stderr
