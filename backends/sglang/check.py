# pyright: reportMissingImports=false
"""The steps of SGLang's load that need no weights, for `doctor`."""

from sglang.srt.configs.model_config import ModelConfig as SGLangModelConfig
from sglang.srt.model_loader.utils import get_model_architecture

from ...common.config.schema import ModelConfig
from .server_args import build_server_args


def check_arguments(config: ModelConfig) -> None:
    build_server_args(config)


def check_model(config: ModelConfig) -> None:
    """SGLang's model config checks the length and the quantization."""
    server_args = build_server_args(config)
    server_args.resolve_once()
    get_model_architecture(SGLangModelConfig.from_server_args(server_args))
