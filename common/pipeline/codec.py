"""A model's text side, which needs no engine: its tokenizer, chat template and output formats."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from ..chat.messages import Tool
from ..chat.source import PLAIN_TEMPLATE, read_template
from ..chat.template import ChatTemplate
from ..config.checkpoint import is_encoder_decoder
from ..config.schema import ModelConfig
from ..parsing import Formats, OutputParser, choose_formats, response_template
from ..parsing.formats import GENERAL
from ..text.tokenizer import Tokenizer
from .decoding import Parser

log = logging.getLogger(__name__)


@dataclass(frozen=True, slots=True)
class Codec:
    tokenizer: Tokenizer
    template: ChatTemplate | None
    formats: Formats
    eos_token_ids: tuple[int, ...]
    frames_chats: bool = False
    """Whether a rendered chat gets the tokenizer's special tokens, as a raw prompt does.

    An encoder needs them, and only a template that came with the checkpoint can be relied on to
    write them.
    """

    @classmethod
    def load(cls, config: ModelConfig) -> Self:
        options = config.options
        tokenizer = Tokenizer.load(
            config.tokenizer_path, trust_remote_code=config.settings.trust_remote_code
        )
        facts, folder = tokenizer.facts, Path(config.tokenizer_path)
        # A tokenizer's own code may supply a template that is in no file.
        own = None if options.chat_template else read_template(folder) or facts.chat_template
        frames_chats = is_encoder_decoder(config.checkpoint) and not own
        source = options.chat_template or own or (PLAIN_TEMPLATE if frames_chats else None)
        choices: dict[str, Any] = {
            "tool_format": options.tool_format,
            "reasoning_format": options.reasoning_format,
            "tool_parser": options.tool_parser,
            "reasoning_parser": options.reasoning_parser,
            "has_response_template": facts.has_response_template and response_template.available(),
        }
        template = ChatTemplate(source, facts.special_tokens, **choices) if source else None
        formats = template.formats if template else choose_formats(None, **choices)
        for warning in formats.warnings:
            log.warning("%s", warning)
        for reason in formats.reasons if config.checkpoint.task == "generate" else ():
            log.info("%s", reason)

        # Checkpoints disagree with themselves about the end of a turn, so every source counts.
        markers = formats.tool.stop_markers if formats.tool else ()
        ends = (
            facts.eos_id,
            *config.checkpoint.eos_token_ids,
            *map(tokenizer.added_tokens.get, markers),
        )
        eos_token_ids = tuple(dict.fromkeys(id for id in ends if id is not None))
        return cls(tokenizer, template, formats, eos_token_ids, frames_chats)

    @property
    def parses_calls(self) -> bool:
        return self.formats.tool is not None or self.formats.use_response_template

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
