"""Writes LocalAI's gallery index, deploy/gallery.yaml, for the repository that holds the images."""

import argparse
import re
import tomllib
from pathlib import Path
from string import Template

ROOT = Path(__file__).resolve().parent.parent
REPOSITORY = re.compile(r"[a-z0-9][a-z0-9.-]*(:\d+)?(/[a-z0-9][a-z0-9._-]*)+")


def render_index(repository: str) -> str:
    if not REPOSITORY.fullmatch(repository):
        raise ValueError(
            f"{repository!r} is not a repository of images; "
            "give REPOSITORY=HOST/PATH in lower case, with no scheme or tag"
        )
    version = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["version"]
    template = Template((ROOT / "deploy" / "gallery.yaml").read_text())
    return template.substitute(REPOSITORY=repository, VERSION=version)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m scripts.gallery", description=__doc__)
    parser.add_argument("repository")
    parser.add_argument("index", type=Path)
    args = parser.parse_args()
    try:
        index = render_index(args.repository)
    except ValueError as error:
        parser.error(str(error))
    args.index.parent.mkdir(parents=True, exist_ok=True)
    args.index.write_text(index)
