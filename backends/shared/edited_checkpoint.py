"""Shows an engine a checkpoint as the settings have it, and nothing that it would misread."""

import json
import tempfile
from collections.abc import Mapping
from pathlib import Path

from msgspec.structs import replace

from ...common.config.schema import ModelConfig
from ...common.config.weight_files import (
    ADAPTER_CONFIG,
    INDEX_SUFFIX,
    OTHER_PATTERNS,
    USUAL_NAMES,
    weight_files,
)

HIDDEN = ("config.json", "params.json", "consolidated*", "adapter_*")
"""Given Mistral's own format beside it, vLLM would not read config.json. An adapter is among the
model's adapters already, and transformers would apply it a second time."""


def stage_checkpoint(config: ModelConfig) -> ModelConfig:
    """Where the folder will not do as it is, point the model at a folder of links to its files."""
    checkpoint, source = config.checkpoint, Path(config.checkpoint.path)
    hf_config = dict(checkpoint.hf_config)
    named = hf_config.pop("transformers_weights", None)
    differs = checkpoint.is_config_edited or named or (source / ADAPTER_CONFIG).exists()
    if checkpoint.is_gguf or not differs:
        return config
    hidden = (*HIDDEN, *OTHER_PATTERNS, f"*{INDEX_SUFFIX}") if named else HIDDEN
    links = {path.name: path for path in source.iterdir() if not any(map(path.match, hidden))}
    if named:  # Only transformers reads that key, so its files take the usual names.
        is_index = named.endswith(INDEX_SUFFIX)
        shards = weight_files(source) if is_index else []
        links |= {path.name: path for path in shards if path.parent == source}
        links[USUAL_NAMES[is_index]] = source / named
    folder = folder_of_links(config, links)
    (folder / "config.json").write_text(json.dumps(hf_config))
    staged = replace(checkpoint, path=str(folder), hf_config=hf_config, is_config_edited=False)
    return replace(config, checkpoint=staged)


def folder_of_links(config: ModelConfig, links: Mapping[str, Path]) -> Path:
    folder = Path(tempfile.mkdtemp(prefix="checkpoint-", dir=config.scratch_dir or None))
    for name, path in links.items():
        (folder / name).symlink_to(path)
    return folder
