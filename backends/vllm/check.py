"""The steps of vLLM's load that need no weights, for `doctor`."""

from ...common.config.schema import ModelConfig
from .arguments import build_args, read_user_args
from .environment import prepare_environment


def check_arguments(config: ModelConfig) -> None:
    read_user_args(config)


def check_model(config: ModelConfig) -> None:
    """vLLM's model config checks the architecture, the length and the quantization."""
    prepare_environment(config)
    build_args(config, read_user_args(config), {}).create_model_config()
