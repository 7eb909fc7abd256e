"""Chooses the runtime of a model, and foretells that choice for `doctor`."""

import logging
import subprocess
import sys
from contextlib import nullcontext
from pathlib import Path

import msgspec

from ...common.config.checkpoint import is_encoder_decoder
from ...common.config.rope import has_dynamic_rope
from ...common.config.schema import ModelConfig, Task
from ..shared.gpu import may_have_gpu
from .batch.pooler import Pooler
from .hf.layer_types import unpaged_layer_types
from .lazy_towers import LazyTowers
from .loop.arguments import Arguments, read_arguments
from .loop.assembly import LoadedModel
from .native.gguf import only_compiled
from .native.library import Kernels
from .native.load import Verdict, check_eligible, choose_variant, load_compiled
from .native.load_pooler import check_pooling, load_compiled_pooler
from .weights.tensor import Unavailable

log = logging.getLogger(__name__)

UNPAGED_FAMILIES = {
    **dict.fromkeys(("mamba", "falcon_mamba", "jamba"), "Mamba 1 cannot continue from its state"),
    **dict.fromkeys(("rwkv", "recurrent_gemma"), "its layers keep state in a way of their own"),
    "bloom": "its attention is its own code",
}
"""What the load's trial is known to find, and a config's layer types do not show."""
TRIAL = "the load keeps this path if it gives the model's own logits"


def load_generative(config: ModelConfig, arguments: Arguments) -> LoadedModel:
    """On the compiled step where that can run it, and otherwise on torch."""
    if config.checkpoint.is_gguf:
        with only_compiled(config):
            compiled_variant(config)
            return _load_compiled(config, arguments)
    if _runs_on_cpu(config, arguments):
        try:
            return _load_compiled(config, arguments)
        except Unavailable as reason:
            log.info("the model runs on torch, because %s", reason)
    from .hf.load.decoder import load_on_torch

    return load_on_torch(config, arguments)


def _load_compiled(config: ModelConfig, arguments: Arguments) -> LoadedModel:
    runner, capacity = load_compiled(config, arguments, verify_apart)
    towers = LazyTowers(config)
    return LoadedModel(runner, capacity, towers if towers.features else None)


def load_pooler(config: ModelConfig, arguments: Arguments) -> Pooler:
    """The same choice, for a model that embeds, ranks or labels tokens."""
    try:
        with only_compiled(config) if config.checkpoint.is_gguf else nullcontext():
            compiled_variant(config)
            return load_compiled_pooler(config, arguments, verify_apart)
    except Unavailable as reason:
        log.info("the model runs on torch, because %s", reason)
    from .hf.pooler import TorchPooler

    return TorchPooler(config, arguments)


def verify_apart(folder: Path, kernels: Kernels, task: Task) -> Verdict:
    """In a process of its own, which takes torch's memory with it."""
    command = [sys.executable, "-P", "-m", f"{__package__}.verify"]
    command += [str(folder), kernels.variant, str(kernels.num_threads), task]
    result = subprocess.run(command, capture_output=True, text=True, errors="replace")
    if result.returncode:  # The torch path will load it, or say better what is wrong.
        cause = result.stderr.strip().rpartition("\n")[2]
        raise Unavailable(f"checking the compiled step failed: {cause or result.returncode}")
    return msgspec.msgpack.decode(bytes.fromhex(result.stdout.rpartition("\n")[2]))


def _runs_on_cpu(config: ModelConfig, arguments: Arguments) -> bool:
    """torch takes seconds to import, so it is asked only if the machine may have a GPU."""
    if arguments.device == "auto":
        if config.settings.main_gpu == "cpu" or not (sys.platform == "darwin" or may_have_gpu()):
            return True
    elif arguments.device == "cpu":
        return True
    from .hf.model import pick_device

    return pick_device(config).type == "cpu"


def compiled_variant(config: ModelConfig) -> str:
    """The compiled step's kernels. Raises `Unavailable` if the config sends the model to torch."""
    arguments = read_arguments(config)
    if config.checkpoint.is_gguf and arguments.device not in ("auto", "cpu"):
        raise Unavailable(f"device is {arguments.device}, and a GGUF model runs only on a CPU")
    if not (config.checkpoint.is_gguf or _runs_on_cpu(config, arguments)):
        raise Unavailable("it runs on a GPU")
    if config.checkpoint.task != "generate":
        check_pooling(config)
    check_eligible(config)
    return choose_variant(arguments)


def expected_path(config: ModelConfig) -> str:
    """The path and the reason for it, for `doctor`. Only a load can try the weights."""
    if is_encoder_decoder(config.checkpoint):
        return "the encoder-decoder path, on torch, where requests take turns"
    if config.checkpoint.is_gguf:
        return "the compiled step, on a CPU, as for every GGUF model"
    try:
        variant = compiled_variant(config)
    except Unavailable as reason:
        return f"{_torch_path(config)}. It runs on torch because {reason}"
    return f"the compiled step with {variant} kernels, as its family has one on a CPU; {TRIAL}"


def _torch_path(config: ModelConfig) -> str:
    if config.checkpoint.task != "generate":
        return "padded batches"
    hf_config = config.checkpoint.hf_config
    text_config = hf_config.get("text_config") or hf_config
    layer_types = text_config.get("layer_types") or text_config.get("layers_block_type") or ()
    reason = UNPAGED_FAMILIES.get(text_config.get("model_type", ""))
    if other := unpaged_layer_types(layer_types):
        reason = f"it has layers of type {', '.join(other)}"
    if has_dynamic_rope(config.checkpoint):
        reason = "it has dynamic RoPE"
    if reason:
        return f"unpaged, one request at a time, because {reason}"
    return f"paged and batched, as its config names no layer that prevents it; {TRIAL}"
