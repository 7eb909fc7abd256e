"""What a caller who may not run code on this machine can still load.

Engines have hundreds of arguments, and gain more with each release. So this lists what is known to
be harmless, and refuses the rest.
"""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NoReturn

from ..errors import LoadError
from ..grpc_auth import TOKEN_VARIABLE
from ..json_types import is_dict, is_list
from .engine_args import is_known_key
from .json_files import read_object
from .schema import ModelConfig

TRUST_VARIABLE = "ENGINEBAY_TRUST_REMOTE_CALLERS"
WORD = re.compile(r"[\w,-]*(:\d+)?")
"""Unlike an import path, a file, a URL or a hub id, it has no dot and no slash."""
LEAVES_FOLDER = re.compile(r"^/|\.\.")
"""No git revision does. Offline, the hub's library opens a revision as a file in its cache."""
JOINS_MACHINES = ("data_parallel_", "distributed_")
"""An engine's processes exchange pickles, so these would let the caller's own join them."""
SAFE_FORMATS = (None, "auto", "safetensors")
PICKLES = (".bin", ".pt", ".pth", ".ckpt", ".pkl", ".pickle")
TRAINER_STATE = ("training_args", "optimizer", "scheduler", "rng_state", "scaler", "openvino")
"""Files that lie beside many checkpoints, and that no load opens."""


def refuse(what: str, harm: str = "run code") -> NoReturn:
    raise LoadError(
        f"{what} can {harm}, and this call came from beyond loopback with no token; set "
        f"{TOKEN_VARIABLE} on both sides, or start the backend with {TRUST_VARIABLE}=1"
    )


def check_settings(config: ModelConfig, operators_args: dict[str, Any]) -> None:
    settings, options = config.settings, config.options
    # The caller names the models folder too, so no folder is a bound on these.
    if options.template_file not in (None, operators_args.get("chat_template")):
        refuse("a chat_template that is a path, not the template's text,", "read any file")
    if LEAVES_FOLDER.search(options.revision or ""):
        refuse("a revision that is a path", "read any file")
    if settings.trust_remote_code:
        refuse("trust_remote_code")
    if settings.load_format not in SAFE_FORMATS:
        refuse(f"load_format {settings.load_format!r}")
    if not _is_plain(settings.mm_processor_kwargs):
        refuse("this mm_processor_kwargs")
    for key, value in config.engine_args.items():
        # The embedded engine's few arguments are Enginebay's own, and it passes no other on.
        is_known = is_known_key(key) or config.engine == "transformers"
        is_harmless = is_known and not key.startswith(JOINS_MACHINES) and not is_dict(value)
        if not (is_harmless and _is_plain(value)) and (key, value) not in operators_args.items():
            refuse(f"the engine argument {key!r}")


def check_files(config: ModelConfig) -> None:
    others = (config.settings.draft_model, *(adapter.path for adapter in config.adapters))
    for folder in map(Path, filter(None, (config.checkpoint.path, *others))):
        if found := next(_find_code(folder), None):
            refuse(found)


def _is_plain(value: Any) -> bool:
    if is_dict(value):
        return not any("code" in key for key in value) and _is_plain(list(value.values()))
    if is_list(value):
        return all(map(_is_plain, value))
    return not isinstance(value, str) or bool(WORD.fullmatch(value))


def _find_code(folder: Path) -> Iterator[str]:
    """Pickles that a load would open, and kernels that it would fetch."""
    if not folder.is_dir():
        return
    config = read_object(folder / "config.json")
    if _names_kernel(config):
        yield "the attention kernel that config.json names"
    named = [config.get("transformers_weights") or "model.safetensors"]
    chosen = [folder / name for name in named if name.endswith(".index.json")]
    for index in (*folder.glob("*.safetensors.index.json"), *chosen):
        named += read_object(index).get("weight_map", {}).values()
    suffixes = (".safetensors", ".safetensors.index.json")
    yield from (f"the pickle {name}" for name in named if not name.endswith(suffixes))
    for path in (*folder.glob("*"), *folder.glob("*/*")):
        if path.suffix in PICKLES and not path.name.startswith(TRAINER_STATE):
            # Loaders prefer a safetensors file of the same name.
            stem = path.stem.removeprefix("pytorch_").partition("-0")[0]
            if not any((path.parent / (stem + suffix)).exists() for suffix in suffixes):
                yield f"the pickle {path.relative_to(folder)}"


def _names_kernel(config: dict[str, Any]) -> bool:
    chosen = [value for key, value in config.items() if "_implementation" in key]
    return not _is_plain(chosen) or any(map(_names_kernel, filter(is_dict, config.values())))
