"""The entry point. SGLang is imported only for the tasks that need it."""

import importlib

from ...common.config.schema import ModelConfig
from ...common.engine import Engine


async def start(config: ModelConfig) -> Engine:
    name = "vision_encoder" if config.checkpoint.task == "encode_images" else "adapter"
    return await importlib.import_module(f".{name}", __package__).start(config)
