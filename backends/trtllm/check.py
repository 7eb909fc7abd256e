"""The steps of TensorRT-LLM's load that need no weights, for `doctor`."""

from ...common.config.schema import ModelConfig
from .arguments import build_args, read_user_args


def check_arguments(config: ModelConfig) -> None:
    read_user_args(config)


def check_model(config: ModelConfig) -> None:
    build_args(config, read_user_args(config), {})
