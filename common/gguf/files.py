"""Picks a model among GGUF files."""

from collections.abc import Iterable
from pathlib import Path

from ..errors import LoadError
from .header import read_header


def list_models(files: Iterable[Path]) -> list[Path]:
    """The first part of each model, without projectors, adapters and the like."""
    headers = map(read_header, sorted(files))
    return sorted({h.path for h in headers if h.is_model})


def find_model(models: list[Path], place: str) -> Path:
    if len(models) > 1:
        names = ", ".join(path.name for path in models)
        raise LoadError(f"{place} holds several GGUF models ({names}); name one of the files")
    return models[0]


def name_patterns(quantization: str) -> list[str]:
    """Globs for the files of one type, whole or split, in either case. F16 must not match BF16."""
    name = "".join(f"[{letter.lower()}{letter.upper()}]" for letter in quantization)
    return [f"*[-._]{name}{end}.gguf" for end in ("", "-?????-of-?????")]
