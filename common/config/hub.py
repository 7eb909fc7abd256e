"""Finds a model's files: in a local folder, in the hub cache, or by downloading them."""

import re
from pathlib import Path

from ..errors import LoadError

HUB_ID = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")


def locate(
    name: str, *, within: str = "", revision: str | None = None, weights: bool = True
) -> Path:
    """The folder of `name`: a path, a path below `within`, or a hub id."""
    for path in (Path(within, name), Path(name).expanduser()):
        if path.is_dir():
            return path.absolute()
        if path.is_file():
            raise LoadError(
                f"{path} is a file; Enginebay needs the folder of a transformers checkpoint "
                "(GGUF files belong to LocalAI's llama-cpp backend)"
            )
    repo_id = re.sub(r"^(huggingface|hf)://", "", name)
    if not HUB_ID.fullmatch(repo_id):
        raise LoadError(f"model {name!r} is neither a folder nor a hub id such as org/name")
    from .download import download  # The hub's library is slow to import, and a folder needs none.

    return download(repo_id, revision, weights)
