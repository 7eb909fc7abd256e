"""The flat zip from which smg builds a model's tokenizer, chat template and image settings."""

import io
import json
import zipfile
from pathlib import Path

from ...common.chat.source import split_template
from ...common.config.schema import ModelConfig
from ...common.gguf.header import is_gguf
from ...common.text.tokenizer import Tokenizer

# Named one by one, since a model's folder may hold anything else.
PATTERNS = """
    config.json generation_config.json preprocessor_config.json processor_config.json
    tokenizer.json tokenizer_config.json special_tokens_map.json added_tokens.json
    vocab.json vocab.txt merges.txt tokenizer.model tiktoken.model *.tiktoken
    chat_template.jinja chat_template.json
"""


def zip_tokenizer(config: ModelConfig) -> bytes:
    """The same files always give the same bytes, so workers agree on the fingerprint."""
    files = (
        _gguf_files(config)
        if is_gguf(config.tokenizer_path)
        else _read_files(config.tokenizer_path)
    )
    for name, content in _read_files(config.checkpoint.path).items():
        if name.endswith("config.json"):  # A separate tokenizer's folder may lack the model's.
            files.setdefault(name, content)
    if template := config.options.chat_template:
        settings = json.loads(files.get("tokenizer_config.json", "{}"))
        files["tokenizer_config.json"] = json.dumps(settings | {"chat_template": template}).encode()
        files["chat_template.jinja"] = template.encode()
        files.pop("chat_template.json", None)
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for name, content in sorted(files.items()):
            archive.writestr(zipfile.ZipInfo(name), content, zipfile.ZIP_DEFLATED)
    return buffer.getvalue()


def _gguf_files(config: ModelConfig) -> dict[str, bytes]:
    """What the folder of the checkpoint that it was converted from would hold."""
    tokenizer, checkpoint = Tokenizer.for_model(config), config.checkpoint
    settings = dict(tokenizer.info.special_tokens)
    if source := tokenizer.info.chat_template:
        settings["chat_template"] = split_template(source)[0]
    texts = {
        "tokenizer.json": tokenizer.backend.to_str(),
        "tokenizer_config.json": json.dumps(settings),
        "config.json": json.dumps(
            checkpoint.hf_config | {"eos_token_id": checkpoint.eos_token_ids}
        ),
    }
    return {name: text.encode() for name, text in texts.items()}


def _read_files(folder: str) -> dict[str, bytes]:
    paths = (path for pattern in PATTERNS.split() for path in Path(folder).glob(pattern))
    return {path.name: path.read_bytes() for path in paths if path.is_file()}
