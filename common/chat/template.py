"""The checkpoint's chat template."""

import logging
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import jinja2

# The public entry point mixes template variables with its own arguments, `chat_template` among
# them, and our variables come from clients.
from transformers.utils.chat_template_utils import _compile_jinja_template

from ..config.checkpoint import read_json
from ..engine import Modality
from ..errors import InvalidRequest, LoadError
from .history import TemplateTraits, write_history
from .messages import Chat, Message, Tool
from .probe import probe_dialect, probe_placeholder, probe_shows_tools

log = logging.getLogger(__name__)

ChatTemplateSource = str | Mapping[str, str]
"""One template, or the "default" and "tool_use" ones."""


def find_template(folder: str, hf_tokenizer: Any) -> ChatTemplateSource | None:
    """A processor's template comes first, as the tokenizer's may know nothing of media."""
    stored = read_json(Path(folder, "chat_template.json")) or {}
    return stored.get("chat_template") or hf_tokenizer.chat_template


class ChatTemplate:
    def __init__(self, source: ChatTemplateSource, special_tokens: Mapping[str, Any]) -> None:
        named = {"default": source} if isinstance(source, str) else source
        plain = named.get("default") or next(iter(named.values()))
        self.source = named.get("tool_use", plain)
        """The template that handles tools, from which the output's formats are detected."""
        try:
            self._plain = _compile_jinja_template(plain)
            self._with_tools = _compile_jinja_template(self.source)
        except jinja2.TemplateSyntaxError as error:
            raise LoadError(
                f"the chat template has an error on line {error.lineno}: {error}"
            ) from None
        self._special_tokens = special_tokens
        self._reserved = {"messages", "tools", "add_generation_prompt", *special_tokens}
        self._reserved |= self._plain.environment.globals.keys()
        self._dialect = probe_dialect(self.source, self._render)
        self._shows_tools = probe_shows_tools(self._render, self._dialect)

    def render(self, chat: Chat, tools: Sequence[Tool] = ()) -> str:
        """The conversation, up to where the assistant's next turn begins."""
        variables = {k: v for k, v in chat.variables.items() if k not in self._reserved}
        if reserved := sorted(self._reserved & chat.variables.keys()):
            log.warning("a request may not set the template variables %s; left out", reserved)
        if tools and not self._shows_tools:
            log.warning("a request offered tools, but the chat template does not show them")
        if "enable_thinking" in variables:
            variables.setdefault("thinking", variables["enable_thinking"])  # DeepSeek, Kimi.
        return self._render(chat.messages, tools, self._dialect, variables)

    def placeholder(self, modality: Modality) -> str:
        return probe_placeholder(self._render, self._dialect, modality)

    def _render(
        self,
        messages: Sequence[Message],
        tools: Sequence[Tool],
        traits: TemplateTraits,
        variables: Mapping[str, Any] | None = None,
    ) -> str:
        context = {
            "documents": None,
            **(variables or {}),
            **self._special_tokens,
            "messages": write_history(messages, traits),
            "tools": list(tools) or None,
            "add_generation_prompt": True,
        }
        try:
            return (self._with_tools if tools else self._plain).render(context)
        except Exception as error:  # A template is a program, and can raise anything.
            raise InvalidRequest(f"the chat template rejected these messages: {error}") from error
