"""The tokenizer's folder for an engine that builds its own llguidance vocabulary from one.

Such an engine ends a grammar only with the tokenizer's end token, so that must be the one with
which the model ends a turn. vLLM also fails every grammar if the tokenizer has more tokens than the
model has logits. Gemma 3 1B's does: it has the image token of its larger siblings. The model can
neither read nor write such a token, so a copy without it loses nothing.
"""

import json
import tempfile
from collections.abc import Collection
from pathlib import Path
from typing import Any

from ...common.config.json_files import read_object
from ...common.config.schema import ModelConfig
from ...common.pipeline.codec import Codec

# transformers adds back any token that one of these names.
NAMING_FILES = ("tokenizer_config.json", "special_tokens_map.json", "added_tokens.json")


def fitting_tokenizer(config: ModelConfig) -> str:
    """The folder of the model's own tokenizer if it fits, and otherwise of a corrected copy."""
    source = Path(config.tokenizer_path).absolute()
    num_logits = config.checkpoint.text_config.get("vocab_size")
    tokenizer = read_object(source / "tokenizer.json") if num_logits else {}
    added = tokenizer.get("added_tokens") or []
    excess = {token["content"] for token in added if token["id"] >= num_logits}
    end = _end_token_entry(config)
    if not (excess or end):
        return config.tokenizer_path

    files = {name: _without(excess, read_object(source / name)) for name in NAMING_FILES}
    if excess:
        files["tokenizer.json"] = tokenizer | {"added_tokens": _without(excess, added)}
    for name in NAMING_FILES[:2]:
        files[name] |= end
    copy = Path(tempfile.mkdtemp(prefix="tokenizer-", dir=config.scratch_dir or None))
    for path in source.iterdir():
        if path.name in files:
            (copy / path.name).write_text(json.dumps(files[path.name]))
        else:
            (copy / path.name).symlink_to(path)
    return str(copy)


def _end_token_entry(config: ModelConfig) -> dict[str, str]:
    """What the tokenizer's settings must say of its end token, if they name another."""
    if config.checkpoint.task != "generate":
        return {}
    codec = Codec.read(config)
    if codec.eos_token_ids[:1] in ((), (codec.tokenizer.info.eos_id,)):
        return {}
    return {"eos_token": codec.tokenizer.piece(codec.eos_token_ids[0])}


def _without(tokens: Collection[str], value: Any) -> Any:
    """A JSON value without its mentions of `tokens`: as a key, a string or a token's record."""

    def is_kept(item: Any) -> bool:
        name = item.get("content") if isinstance(item, dict) else item
        return not (isinstance(name, str) and name in tokens)

    if isinstance(value, dict):
        return {k: _without(tokens, v) for k, v in value.items() if is_kept(k) and is_kept(v)}
    if isinstance(value, list):
        return [_without(tokens, item) for item in value if is_kept(item)]
    return value
