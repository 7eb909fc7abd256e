"""Finds the files that hold a checkpoint's weights."""

from pathlib import Path

from ..errors import LoadError
from ..json_types import is_dict
from .json_files import read_object

INDEX_SUFFIX = ".index.json"
USUAL_NAMES = (
    *("model.safetensors", "model.safetensors.index.json"),
    *("pytorch_model.bin", "pytorch_model.bin.index.json"),
)
"""In the order in which transformers looks for them."""
OTHER_PATTERNS = ("*.safetensors", "*.bin", "*.pt", "*.pth")
"""vLLM and SGLang take files of any name, such as Mistral's consolidated.safetensors."""
ADAPTER_CONFIG = "adapter_config.json"
ADAPTER_WEIGHTS = ("adapter_model.safetensors", "adapter_model.bin")
NOT_WEIGHTS = (*ADAPTER_WEIGHTS, "training_args.bin", "optimizer.pt", "scheduler.pt")


def weight_files(folder: Path) -> list[Path]:
    """The files that a load reads, an adapter's aside. One that the folder names may be absent."""
    if folder.is_file():  # A GGUF model.
        return [folder]
    if named := named_weights(folder):
        return _expand(folder, named)
    forms = [_expand(folder, name) for name in USUAL_NAMES if (folder / name).is_file()]
    forms += [
        sorted(path for path in folder.glob(pattern) if path.name not in NOT_WEIGHTS)
        for pattern in OTHER_PATTERNS
    ]
    # A download takes every index, and the shards of only one.
    return next((paths for paths in forms if any(map(Path.is_file, paths))), forms[0])


def missing_weights(folder: Path) -> str | None:
    """What the folder lacks, in words that follow "it has no"."""
    if not (paths := weight_files(folder)):
        return "weights in safetensors or PyTorch format"
    return next((path.name for path in paths if not path.is_file()), None)


def named_weights(folder: Path) -> str | None:
    """The file or index that config.json puts in the place of the usual ones."""
    name = read_object(folder / "config.json").get("transformers_weights")
    if name is not None and not str(name).removesuffix(INDEX_SUFFIX).endswith(".safetensors"):
        raise LoadError(
            f"transformers_weights in {folder / 'config.json'} is {name!r}; it must name a "
            "safetensors file, or the index of several"
        )
    return name


def _expand(folder: Path, name: str) -> list[Path]:
    path = _inside(folder, name)
    if not (name.endswith(INDEX_SUFFIX) and path.is_file()):
        return [path]
    shards = read_object(path).get("weight_map")
    if not (shards and is_dict(shards)):
        raise LoadError(f"{path} has no weight_map; download it again")
    return [_inside(folder, shard) for shard in sorted(set(map(str, shards.values())))]


def _inside(folder: Path, name: str) -> Path:
    if Path(name).is_absolute() or ".." in Path(name).parts:
        raise LoadError(f"{folder} names the weights {name!r}, which must lie inside that folder")
    return folder / name
