"""The steps of the embedded engine's load that need no weights, for `doctor`."""

from ...common.config.schema import ModelConfig
from .loop.arguments import read_arguments
from .native.gguf import only_compiled
from .runtimes import compiled_variant
from .weights.tensor import Unavailable


def check_arguments(config: ModelConfig) -> None:
    read_arguments(config)


def check_model(config: ModelConfig) -> None:
    task = config.checkpoint.task
    if config.checkpoint.is_gguf:
        with only_compiled(config):
            compiled_variant(config)
    elif task != "encode_images":
        from .hf.load.check import build_without_weights, check_cpu_kernels

        build_without_weights(config)
        if task == "generate":
            try:
                compiled_variant(config)
            except Unavailable:
                check_cpu_kernels(config)
