"""Finds a model's files: in a local folder, in the hub cache, or by downloading them."""

import re
from pathlib import Path

from ..errors import LoadError
from ..gguf.files import find_model, list_models
from ..gguf.header import is_gguf, read_header

HUB_ID = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")
HUB_GGUF = re.compile(rf"(?:(?:huggingface|hf)://)?(?P<repo>{HUB_ID.pattern}):(?P<type>\w[\w.-]*)")
CHECKPOINT_WEIGHTS = ("*.safetensors", "pytorch_model*.bin")


def locate_model(
    name: str, *, within: str = "", revision: str | None = None, weights: bool = True
) -> Path:
    """As `locate`, but for a GGUF model it gives the file, or its first part."""
    for path in (Path(within, name), Path(name).expanduser()):
        if is_gguf(path) or (path.is_file() and path.suffix == ".gguf"):
            return read_header(path.absolute()).path
        if path.is_dir():
            has_weights = any(any(path.glob(pattern)) for pattern in CHECKPOINT_WEIGHTS)
            files = [] if has_weights else list_models(path.absolute().glob("*.gguf"))
            return find_model(files, str(path)) if files else path.absolute()
    if name.lower().endswith(".gguf"):
        raise LoadError(
            f"{Path(within, name)} does not exist; name a GGUF file that does, or one on the hub "
            "as org/name:Q4_K_M"
        )
    if named := HUB_GGUF.fullmatch(name):
        from .download import download_gguf

        return download_gguf(named["repo"], revision, named["type"], weights)
    return locate(name, within=within, revision=revision, weights=weights)


def locate(
    name: str, *, within: str = "", revision: str | None = None, weights: bool = True
) -> Path:
    """The folder of `name`: a path, a path below `within`, or a hub id."""
    for path in (Path(within, name), Path(name).expanduser()):
        if path.is_dir():
            return path.absolute()
        if path.is_file():
            raise LoadError(f"{path} is a file; name the folder that holds the whole checkpoint")
    repo_id = re.sub(r"^(huggingface|hf)://", "", name)
    if not HUB_ID.fullmatch(repo_id):
        raise LoadError(f"model {name!r} is neither a folder nor a hub id such as org/name")
    from .download import download  # The hub's library is slow to import, and a folder needs none.

    return download(repo_id, revision, weights)
