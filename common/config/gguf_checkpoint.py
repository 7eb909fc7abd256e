"""Reads what a GGUF file's header says about the model, as `checkpoint.py` does for a folder."""

import importlib.metadata
import logging
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from ..errors import LoadError, NotServed
from ..gguf.config import read_config
from ..gguf.header import Header, Strings, read_header
from ..gguf.projector import read_projector
from ..gguf.tokenizer.vocabulary import read_settings
from ..json_types import is_list
from .gguf_pooling import read_pooling
from .schema import Checkpoint, Task

log = logging.getLogger(__name__)

SAMPLING_KEYS = {
    "temp": "temperature",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "penalty_repeat": "repetition_penalty",
}


def read_gguf_checkpoint(path: Path, task: Task | None = None) -> Checkpoint:
    checkpoint = _describe(header := read_header(path), task)
    is_bert_reranker = (header.architecture, checkpoint.task) == ("bert", "rerank")
    if is_bert_reranker and "cls.weight" not in header.tensors:
        log.warning(
            "llama.cpp's converter left the pooler layer out of %s, so its scores are not the "
            "original model's; serve the safetensors checkpoint for those",
            path,
        )
    return checkpoint


def add_projector(checkpoint: Checkpoint, name: str, within: str) -> Checkpoint:
    """`name` is a path, or a path below `within`."""
    if not checkpoint.is_gguf:
        log.warning("ignoring 'mmproj': a transformers checkpoint holds its own projector")
        return checkpoint
    header = read_header(Path(within, Path(name).expanduser()).absolute())
    projector = read_projector(header, checkpoint.hf_config)
    if not any(importlib.metadata.distributions(name="torch")):
        raise NotServed("an mmproj needs torch, which comes with enginebay[transformers]")
    return replace(checkpoint, projector=projector)


def _describe(header: Header, task: Task | None) -> Checkpoint:
    config, metadata = read_config(header), header.metadata
    read_settings(header)  # This refuses a tokenizer that is not known.
    tokens = metadata.get("tokenizer.ggml.tokens")
    if isinstance(tokens, Strings) and len(tokens) > config["vocab_size"]:
        raise LoadError(
            f"{header.path} is damaged: some tokens have no embedding; convert it again"
        )
    task, pooling = read_pooling(header, task)
    if head := header.tensors.get("cls.output.weight"):
        config |= _labels(header, head.shape[0] if len(head.shape) > 1 else 1)
    return Checkpoint(
        path=str(header.path),
        hf_config=config,
        task=task,
        window=config["max_position_embeddings"],
        eos_token_ids=_end_tokens(header, config["vocab_size"]),
        pooling=pooling,
        generation_config=_generation_config(metadata, config["vocab_size"]),
    )


def _generation_config(metadata: dict[str, Any], vocab_size: int) -> dict[str, Any]:
    config: dict[str, Any] = {
        name: value if isinstance(value, int) else round(value, 6)
        for key, name in SAMPLING_KEYS.items()
        if isinstance(value := metadata.get(f"general.sampling.{key}"), int | float)
        and 0 <= value < 2**31
    }
    if is_list(banned := metadata.get("tokenizer.ggml.suppress_tokens")):
        config["suppress_tokens"] = [token for token in banned if 0 <= token < vocab_size]
    return config


def _labels(header: Header, count: int) -> dict[str, Any]:
    labels = header.metadata.get(f"{header.architecture}.classifier.output_labels")
    if not (isinstance(labels, Strings) and len(labels) == count):
        labels = [f"LABEL_{n}" for n in range(count)]
    return {"id2label": {str(n): label for n, label in enumerate(labels)}}


def _end_tokens(header: Header, vocab_size: int) -> tuple[int, ...]:
    """llama.cpp passes over an id that is no token's, so files with one are in use."""
    ids = (header.metadata.get(f"tokenizer.ggml.{kind}_token_id") for kind in ("eos", "eot", "eom"))
    return tuple(dict.fromkeys(n for n in ids if isinstance(n, int) and 0 <= n < vocab_size))
