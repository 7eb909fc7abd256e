"""Which models belong to LocalAI's stock backends, and which of those backends takes them."""

import os
from pathlib import Path

from ...common.config.checkpoint import check_type
from ...common.errors import LoadError, NotServed
from .backend_names import STOCK_ENGINES
from .backend_pb2 import ModelOptions
from .backends_dir import BackendsDir

SYSTEM_PATH_VARIABLES = ("LOCALAI_BACKENDS_SYSTEM_PATH", "BACKEND_SYSTEM_PATH")
DEFAULT_SYSTEM_PATH = "/var/lib/local-ai/backends"
OBJECT_STORES = ("s3://", "gs://", "az://")


def why_handed_over(options: ModelOptions, engine: str) -> str | None:
    """Why these options alone send a model to the stock backend, or None if they do not.

    Some models show their kind only in their checkpoint. For those, `resolve` raises `NotServed`.
    """
    try:
        check_type(options.Type)
    except NotServed as error:
        return error.reason
    if options.Quantization.startswith("xpu_"):
        return f"Enginebay does not serve Intel's {options.Quantization} quantization"
    if engine in ("vllm", "sglang"):  # Their stock backends give the engine the name as it is.
        name = options.Model.lower()
        if name.endswith(".gguf") or "gguf" in (options.LoadFormat, options.Quantization):
            return "Enginebay does not serve GGUF files"
        if name.startswith(OBJECT_STORES):
            return "Enginebay does not read models from an object store"
    return None


def find_stock_backend(backends_dir: Path | None, engine: str, reason: str) -> Path:
    """The folder of the stock backend that takes what `engine` does not serve.

    If there is none, raises a `LoadError` that gives `reason` and says what to install.
    """
    name = engine if engine in STOCK_ENGINES else STOCK_ENGINES[0]
    if backends_dir is not None:
        system_path = next(filter(None, map(os.getenv, SYSTEM_PATH_VARIABLES)), DEFAULT_SYSTEM_PATH)
        for path in (backends_dir, Path(system_path)):
            if found := BackendsDir(path).find_stock(name):
                return found
    install = f"`local-ai backends install {name}`"
    if backends_dir is not None and backends_dir / name in BackendsDir(backends_dir).ours():
        # LocalAI would write its meta entry into ours.
        install = f"`enginebay register --undo`, then {install}, then register again"
    if name != STOCK_ENGINES[0]:
        install += " (a speech, music or OpenVINO model needs `backend: transformers` instead)"
    raise LoadError(
        f"{reason}, and LocalAI has no stock {name} backend to hand the model to; run {install}"
    )
