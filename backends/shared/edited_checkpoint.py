"""Gives an engine a checkpoint whose config.json the model's settings have changed."""

import json
import tempfile
from pathlib import Path

from msgspec.structs import replace

from ...common.config.schema import ModelConfig


def stage_checkpoint(config: ModelConfig) -> ModelConfig:
    """If the config was edited, point the model at a folder of links with the new config.json."""
    checkpoint = config.checkpoint
    if not checkpoint.is_config_edited:
        return config
    folder = Path(tempfile.mkdtemp(prefix="checkpoint-", dir=config.scratch_dir or None))
    for path in Path(checkpoint.path).iterdir():
        # Given Mistral's own format beside it, vLLM would not read config.json.
        if not path.name.startswith(("config.json", "params.json", "consolidated")):
            (folder / path.name).symlink_to(path)
    (folder / "config.json").write_text(json.dumps(checkpoint.hf_config))
    return replace(config, checkpoint=replace(checkpoint, path=str(folder), is_config_edited=False))
