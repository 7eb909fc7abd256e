"""Wraps a text to embed, or a pair to rank, in the checkpoint's chat template.

The messages are those that sentence-transformers makes, since such models are trained through it.
"""

import contextlib
from collections.abc import Sequence
from typing import Any

from ..config.schema import Checkpoint, ModelConfig
from ..errors import InvalidRequest, LoadError
from ..text.tokenizer import Tokenizer
from .escape import ControlTokenEscaper, encode_with_cuts
from .sandbox import compile_template
from .source import ChatTemplateSource, split_template
from .turn_tokens import markers_in

ROLES = {1: ("user",), 2: ("query", "document")}
SAMPLES = ("0", "1 2 3 4")


class Wrapper:
    def __init__(
        self, source: str, tokenizer: Tokenizer, checkpoint: Checkpoint, is_structured: bool
    ) -> None:
        """Raises `InvalidRequest` if the template has no place for the texts."""
        pooling = checkpoint.pooling
        self._template = compile_template(source)
        self._tokenizer = tokenizer
        self._prompt, self._is_structured = pooling.prompt, is_structured
        self._context: dict[str, Any] = {
            **{"add_generation_prompt": False, "tools": None, "documents": None},
            **tokenizer.info.special_tokens,
            **(pooling.wrapping.variables if pooling.wrapping else {}),
        }
        num_texts = 2 if checkpoint.task == "rerank" else 1
        rendered = self._render([SAMPLES[1]] * num_texts)
        if rendered.count(SAMPLES[1]) < num_texts:
            raise InvalidRequest(f"it leaves out a message from {' or '.join(ROLES[num_texts])}")
        markers = markers_in(source + rendered, tokenizer)
        self._escaper = ControlTokenEscaper(tokenizer.control_tokens.union(markers))
        first, second = (self.encode(*[sample] * num_texts) for sample in SAMPLES)
        self.ending = _common_ending(first, second)
        """The tokens that follow the last text. They must outlive a cut."""

    def encode(self, *texts: str) -> list[int]:
        prompt = self._render([self._escaper.escape_text(text) for text in texts])
        return encode_with_cuts(self._tokenizer, prompt)

    def _render(self, texts: Sequence[str]) -> str:
        turns = [("system", self._prompt)] if self._prompt else []
        turns += zip(ROLES[len(texts)], texts, strict=True)
        messages = [
            {"role": role, "content": [{"type": "text", "text": t}] if self._is_structured else t}
            for role, t in turns
        ]
        try:
            return self._template.render(self._context, messages=messages)
        except Exception as error:  # A template is a program, and can raise anything.
            raise InvalidRequest(f"the chat template rejected this input: {error}") from error


def load_wrapper(
    source: ChatTemplateSource | None, tokenizer: Tokenizer, config: ModelConfig
) -> Wrapper | None:
    """None if the model reads its texts bare."""
    checkpoint, wrapping = config.checkpoint, config.checkpoint.pooling.wrapping
    if wrapping is None:
        return None
    source = config.options.chat_template or wrapping.template or source
    if not (source or wrapping.is_required):
        return None
    for is_structured in (wrapping.is_structured, True) if source else ():
        with contextlib.suppress(InvalidRequest):
            return Wrapper(split_template(source or "")[0], tokenizer, checkpoint, is_structured)
    if checkpoint.task == "rerank" and not (wrapping.is_required or checkpoint.pooling.answers):
        return None  # A classifier often keeps the template of the chat model that it came from.
    roles = " and ".join(ROLES[2 if checkpoint.task == "rerank" else 1])
    raise LoadError(
        f"{checkpoint.path} reads its input through a chat template, and has none that renders "
        f"messages from {roles}; supply one with the option chat_template:FILE"
    )


def _common_ending(first: list[int], second: list[int]) -> list[int]:
    length = 0
    while length < min(len(first), len(second)) and first[-1 - length] == second[-1 - length]:
        length += 1
    return first[len(first) - length :]
