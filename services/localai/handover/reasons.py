"""Which models belong to LocalAI's stock backends, and which of those backends takes them."""

import os
import sys
from collections.abc import Sequence
from pathlib import Path

from ....backends.shared.gpu import may_have_gpu
from ....common.config.checkpoint import check_type
from ....common.config.gguf_checkpoint import read_gguf_checkpoint
from ....common.errors import LoadError, NotServed
from ....common.gguf.header import is_gguf, read_header
from ..backend_pb2 import ModelOptions
from ..config.advice import needs_own_template
from ..config.llama_cpp import find_unserved, names_gguf
from ..config.model_yaml import Definition
from ..registration.backends_dir import BackendsDir
from ..registration.names import LLAMA_CPP, STOCK_ENGINES, is_cpu_build

SYSTEM_PATH_VARIABLES = ("LOCALAI_BACKENDS_SYSTEM_PATH", "BACKEND_SYSTEM_PATH")
DEFAULT_SYSTEM_PATH = "/var/lib/local-ai/backends"
OBJECT_STORES = ("s3://", "gs://", "az://")
RPC_VARIABLE = "LLAMACPP_GRPC_SERVERS"


def stock_name(options: ModelOptions, engine: str) -> str:
    if engine in ("vllm", "sglang"):
        return engine
    return LLAMA_CPP if names_gguf(options) else "transformers"


def check_served(
    options: ModelOptions,
    engine: str,
    backends_dir: Path | None = None,
    definitions: Sequence[Definition] = (),
) -> None:
    """Raises `NotServed` if the settings or the machine send a model to the stock backend.

    Other models show their kind only in their files. For those, `resolve` raises it.
    """
    if stock_name(options, engine) == LLAMA_CPP:
        _check_gguf(options, definitions)
        if stock := _find(backends_dir, LLAMA_CPP):
            _check_stock_is_no_better(options, definitions, stock)
        return
    check_type(options.Type)
    if options.Quantization.startswith("xpu_"):
        raise NotServed(f"Enginebay does not serve Intel's {options.Quantization} quantization")
    if engine in ("vllm", "sglang"):  # Their stock backends give the engine the name as it is.
        if names_gguf(options) or "gguf" in (options.LoadFormat, options.Quantization):
            raise NotServed(f"Enginebay does not serve GGUF files on {engine}")
        if options.Model.lower().startswith(OBJECT_STORES):
            raise NotServed("Enginebay does not read models from an object store")


def _check_gguf(options: ModelOptions, definitions: Sequence[Definition]) -> None:
    unserved = [*find_unserved(options), *([RPC_VARIABLE] if os.getenv(RPC_VARIABLE) else [])]
    # These come with each request, which is too late to hand over.
    for key, neutral in (("mirostat", (0,)), ("parameters.tfz", (0, 1))):
        values = filter(None, (definition.find(key) for definition in definitions))
        unserved += (key for value in values if value.number() not in neutral)
    if unserved:
        raise NotServed(f"only llama.cpp has {unserved[0]!r:.80}")
    if any(path.lower().endswith(".gguf") for path in (options.LoraAdapter, *options.LoraAdapters)):
        raise NotServed("Enginebay does not serve GGUF LoRA adapters")


def _check_stock_is_no_better(
    options: ModelOptions, definitions: Sequence[Definition], stock: Path
) -> None:
    """With no stock backend, these models load all the same."""
    # LocalAI adds the option `gpu` if it has found one. gpu_layers is 0 only if the YAML says so.
    has_gpu = "gpu" in options.Options or _may_have_any_gpu()
    if has_gpu and options.NGPULayers and not is_cpu_build(stock.name):
        raise NotServed("llama.cpp would use this machine's GPU (gpu_layers: 0 keeps it off)")
    if any(map(needs_own_template, definitions)) and _lacks_template(options):
        raise NotServed("the file has no chat template, for which llama.cpp would guess one")


def _lacks_template(options: ModelOptions) -> bool:
    if not is_gguf(options.ModelFile) or any("chat_template" in each for each in options.Options):
        return False
    header = read_header(options.ModelFile)
    is_generative = read_gguf_checkpoint(header.path).task == "generate" and not options.Embeddings
    return is_generative and "tokenizer.chat_template" not in header.metadata


def _may_have_any_gpu() -> bool:
    """llama.cpp also runs on Vulkan, SYCL and Metal."""
    return may_have_gpu() or any(Path("/dev/dri").glob("renderD*")) or sys.platform == "darwin"


def find_stock_backend(backends_dir: Path | None, name: str, reason: str) -> Path:
    """The folder of the stock backend `name`, for a model that is not served for `reason`.

    If there is none, raises a `LoadError` that says what to install.
    """
    if found := _find(backends_dir, name):
        return found
    install = f"`local-ai backends install {name}`"
    if backends_dir is not None and backends_dir / name in BackendsDir(backends_dir).ours():
        # LocalAI would write its meta entry into ours.
        install = f"`enginebay register --undo`, then {install}, then register again"
    if name in STOCK_ENGINES[1:]:
        install += " (a speech, music or OpenVINO model needs `backend: transformers` instead)"
    raise LoadError(
        f"{reason}, and LocalAI has no stock {name} backend to hand the model to; run {install}"
    )


def _find(backends_dir: Path | None, name: str) -> Path | None:
    if backends_dir is None:
        return None
    system_path = next(filter(None, map(os.getenv, SYSTEM_PATH_VARIABLES)), DEFAULT_SYSTEM_PATH)
    found = (BackendsDir(path).find_stock(name) for path in (backends_dir, Path(system_path)))
    return next(filter(None, found), None)
