"""A model's text side, which needs no engine: its tokenizer, chat template and output formats."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from ..chat.messages import Tool
from ..chat.source import PLAIN_TEMPLATE, read_template
from ..chat.template import ChatTemplate
from ..chat.turn_tokens import end_of_turn, framing_tokens
from ..chat.wrapping import Wrapper, load_wrapper
from ..config.checkpoint import is_encoder_decoder
from ..config.schema import ModelConfig
from ..parsing import Formats, OutputParser, choose_formats, response_template
from ..parsing.formats.tool_calls import GENERAL
from ..text.infill import Infill
from ..text.tokenizer import Tokenizer
from .decoding import Parser

log = logging.getLogger(__name__)


@dataclass(frozen=True, slots=True)
class Codec:
    tokenizer: Tokenizer
    template: ChatTemplate | None
    formats: Formats
    eos_token_ids: tuple[int, ...]
    """The first is the one that ends a turn, if the template shows which that is."""
    control_tokens: frozenset[str]
    """Those that must stay text where a user or a tool wrote them."""
    infill: Infill | None
    frames_chats: bool = False
    """Whether a rendered chat gets the tokenizer's special tokens, as a raw prompt does.

    An encoder needs them, and only a template that came with the checkpoint can be relied on to
    write them.
    """
    wrapper: Wrapper | None = None
    """For a model that embeds or ranks its input inside a chat template."""

    @classmethod
    def load(cls, config: ModelConfig) -> Self:
        """`read`, with the choice of formats explained in the log."""
        codec = cls.read(config)
        if codec.formats.use_response_template:
            _ = codec.tokenizer.hf  # By the first chat, its files may be another revision's.
        for warning in codec.formats.warnings:
            log.warning("%s", warning)
        for reason in codec.formats.reasons if config.checkpoint.task == "generate" else ():
            log.info("%s", reason)
        return codec

    @classmethod
    def read(cls, config: ModelConfig) -> Self:
        options = config.options
        tokenizer = Tokenizer.for_model(config)
        info, folder = tokenizer.info, Path(config.tokenizer_path)
        # A tokenizer's own code may supply a template that is in no file.
        own = None if options.chat_template else read_template(folder) or info.chat_template
        frames_chats = is_encoder_decoder(config.checkpoint) and not own
        source = options.chat_template or own or (PLAIN_TEMPLATE if frames_chats else None)
        choices: dict[str, Any] = {
            "tool_format": options.tool_format,
            "reasoning_format": options.reasoning_format,
            "tool_parser": options.tool_parser,
            "reasoning_parser": options.reasoning_parser,
            "has_response_template": info.has_response_template,
        }
        template = ChatTemplate(source, info.special_tokens, **choices) if source else None
        wrapper = load_wrapper(source, tokenizer, config)
        formats = template.formats if template else choose_formats(None, **choices)
        framing = framing_tokens(template, tokenizer) if template else ()
        return cls(
            tokenizer,
            template,
            formats,
            _end_ids(config, tokenizer, template, formats),
            tokenizer.control_tokens.union(framing),
            Infill.find(tokenizer.added_tokens),
            frames_chats,
            wrapper,
        )

    @property
    def parses_calls(self) -> bool:
        return self.formats.tool is not None or self.formats.use_response_template

    @property
    def trained_tool_format(self) -> str | None:
        """The name of the model's own syntax for calls, if it has one."""
        if self.formats.use_response_template:
            return "response_template"
        tool = self.formats.tool
        return tool.name if tool and tool.name != GENERAL else None

    def new_parser(self, prompt: str, tools: Sequence[Tool]) -> Parser | None:
        """None if the output can hold neither calls nor reasoning."""
        formats = self.formats
        if formats.use_response_template:
            hf = self.tokenizer.hf
            return response_template.ResponseTemplateParser(hf, prompt=prompt, tools=tools)
        has_calls = formats.tool and (tools or formats.tool.name != GENERAL)
        if has_calls or formats.reasoning:
            return OutputParser(formats.tool, formats.reasoning, prompt=prompt, tools=tools)
        return None


def _end_ids(
    config: ModelConfig, tokenizer: Tokenizer, template: ChatTemplate | None, formats: Formats
) -> tuple[int, ...]:
    """Checkpoints disagree with themselves about the end of a turn, so every source counts."""
    markers = formats.tool.stop_markers if formats.tool else ()
    named = (
        tokenizer.info.eos_id,
        *config.checkpoint.eos_token_ids,
        *tokenizer.info.other_end_ids,
        *map(tokenizer.added_tokens.get, markers),
    )
    known = [id for id in named if id is not None]
    shown = end_of_turn(template, tokenizer, known) if template else None
    return tuple(dict.fromkeys(known if shown is None else [shown, *known]))
