"""Reads from a GGUF header how the model embeds or ranks, with llama.cpp's meanings."""

import re

from ..errors import NotServed
from ..gguf.header import Header
from .schema import Pooling, PoolingMode, Task, Wrapping

POOLING_MODES: dict[int, PoolingMode] = {1: "mean", 2: "cls", 3: "last"}
RANK = 4
ENCODERS = ("bert", "modern-bert", "nomic-bert", "gemma-embedding")
PLACEHOLDERS = re.compile(r"(\{query\}|\{document\})")
PAIR_TEMPLATE = (
    "{% set texts = {'{query}': messages[0].content, '{document}': messages[1].content} %}"
    "{% for piece in pieces %}{{ texts.get(piece, piece) }}{% endfor %}"
)


def read_pooling(header: Header, task: Task | None) -> tuple[Task, Pooling]:
    """`task` is the one that was asked for, if any."""
    kind = header.metadata.get(f"{header.architecture}.pooling_type")
    mode = POOLING_MODES.get(kind) if isinstance(kind, int) else None
    is_encoder, has_head = header.architecture in ENCODERS, "cls.output.weight" in header.tensors
    if (task == "rerank" or kind == RANK) and not has_head:
        raise NotServed("Enginebay does not rank with a GGUF model that has no classifier")
    if task == "generate" and is_encoder:
        raise NotServed(f"a {header.architecture} model cannot generate text; use task:embed")
    task = task or ("rerank" if has_head else "embed" if mode or is_encoder else "generate")
    if task != "rerank":
        return task, Pooling(mode=mode or ("mean" if is_encoder else "last"), normalize=True)
    if is_encoder:
        return task, Pooling(activation="Identity", wrapping=_wrapping(header))
    if header.tensors["cls.output.weight"].shape[:-1] != (2,):
        raise NotServed("Enginebay ranks with a GGUF decoder only by the labels yes and no")
    return task, Pooling(answers=(0, 1), wrapping=_wrapping(header))


def _wrapping(header: Header) -> Wrapping | None:
    """The header's `rerank` template is no Jinja, but text with two placeholders."""
    if not isinstance(text := header.metadata.get("tokenizer.chat_template.rerank"), str):
        return None
    pieces = PLACEHOLDERS.split(text)
    return Wrapping(is_required=True, template=PAIR_TEMPLATE, variables={"pieces": pieces})
