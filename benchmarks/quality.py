"""What narrower weights cost in quality, against llama.cpp on its own files."""

import inspect
import json.encoder
import sysconfig
from collections.abc import Iterable, Iterator
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
from numpy.typing import NDArray
from rich.table import Table

from enginebay.backends.transformers.batch.sequence import Chunk, Sequence
from enginebay.backends.transformers.loop.arguments import read_arguments
from enginebay.backends.transformers.runtimes import load_generative
from enginebay.common.config.resolve import resolve
from enginebay.common.config.schema import ModelSpec
from enginebay.common.text.tokenizer import Tokenizer

from . import models, peers, sides
from .compare import Bench, console
from .cpu import GGUF_TYPES, QUANTIZATIONS

PASSAGE_TOKENS = 256
Rows = NDArray[np.float32]
Passages = list[list[int]]


def quality(bench: Bench) -> None:
    """KL divergence from float32, and perplexity, on one passage of each kind for each round."""
    texts = _texts()
    for model in bench.choices.models:
        folder = models.checkpoint(model)
        tokenizer = Tokenizer.load(str(folder))
        passages = [
            p for text in texts.values() for p in _cut(tokenizer.encode(text), bench.rounds)
        ]
        exact = [logprobs(rows) for rows in logits(folder, passages, dtype="float32")]
        table = Table("KL divergence; perplexity", *texts, "All", title=model)
        for name, outputs in [("float32", exact), *_narrower(bench, model, passages)]:
            scores = np.array(list(map(_score, exact, map(logprobs, outputs), passages)))
            means = [*scores.reshape(len(texts), -1, 2).mean(axis=1), scores.mean(axis=0)]
            table.add_row(name, *(f"{kl:.4f}; {np.exp(loss):.2f}" for kl, loss in means))
        console.print(table)


def logits(path: Path, passages: Passages, **engine_args: str | None) -> Iterator[Rows]:
    """Every position's, which only the runner itself gives."""
    config = resolve(ModelSpec(model=str(path), engine_args=engine_args), "transformers")
    loaded = load_generative(config, read_arguments(config))
    for token_ids in passages:
        blocks = list(range(-(-len(token_ids) // loaded.capacity.block_size)))
        sequence = Sequence(token_ids, blocks=blocks, next_state=0)
        (rows,) = loaded.runner.run([Chunk(sequence, 0, len(token_ids), len(token_ids))])
        yield loaded.runner.to_numpy(rows)


def logprobs(rows: Rows) -> Rows:
    rows = rows - rows.max(axis=1, keepdims=True)
    return rows - np.log(np.exp(rows).sum(axis=1, keepdims=True))


def _narrower(bench: Bench, model: str, passages: Passages) -> Iterator[tuple[str, Iterable[Rows]]]:
    for bits in bench.choices.bits:
        file, quantization = peers.gguf_file(model, GGUF_TYPES[bits]), QUANTIZATIONS[bits]
        yield f"llama.cpp, {GGUF_TYPES[bits]}", peers.llama_cpp_logits(file, passages)
        if "gguf" in bench.choices.formats:
            yield "Enginebay, the same file", logits(file, passages)
        if "safetensors" in bench.choices.formats:
            rows = logits(models.checkpoint(model), passages, quantization=quantization)
            yield f"Enginebay, {quantization or '16 bits'}", rows


def _texts() -> dict[str, str]:
    """What every checkout has at hand."""
    return {
        "Python's reference": "\n".join(sorted(set(topics.values()))),
        "Code": inspect.getsource(json.encoder),
        "Licences": Path(sysconfig.get_path("stdlib"), "LICENSE.txt").read_text(),
        "This manual": (sides.ROOT / "docs" / "configuration.md").read_text(),
    }


def _cut(token_ids: list[int], count: int) -> Passages:
    starts = np.linspace(0, len(token_ids) - PASSAGE_TOKENS, count).astype(int)
    return [token_ids[start : start + PASSAGE_TOKENS] for start in starts]


def _score(exact: Rows, actual: Rows, token_ids: list[int]) -> tuple[float, float]:
    """The mean KL divergence, and the mean loss."""
    divergence = (np.exp(exact) * (exact - actual)).sum(axis=1).mean()
    return divergence, -actual[range(len(token_ids) - 1), token_ids[1:]].mean()
