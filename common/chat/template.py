"""The checkpoint's chat template."""

import logging
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from ..engine import Modality
from ..errors import InvalidRequest
from ..parsing import choose_formats
from .history import TemplateTraits, write_history
from .messages import Chat, Message, Tool
from .prefill import Rendered, continue_message
from .probe import probe_dialect, probe_placeholder, probe_shows_tools
from .sandbox import GLOBAL_NAMES, compile_template
from .source import ChatTemplateSource, read_template, split_template

log = logging.getLogger(__name__)


def find_template(folder: str, hf_tokenizer: Any) -> ChatTemplateSource | None:
    """The template in the checkpoint's files, or else one that a tokenizer's own code supplies."""
    return read_template(Path(folder)) or hf_tokenizer.chat_template


class ChatTemplate:
    def __init__(self, source: ChatTemplateSource, special_tokens: Mapping[str, Any]) -> None:
        plain, self.source = split_template(source)
        """The template that handles tools, from which the output's formats are detected."""
        self._plain = compile_template(plain)
        self._with_tools = self._plain if plain is self.source else compile_template(self.source)
        self._reasoning = choose_formats(self.source).reasoning
        self._special_tokens = special_tokens
        self._reserved = {"messages", "tools", *special_tokens, *GLOBAL_NAMES}
        self._dialect = probe_dialect(self.source, self._render)
        self._shows_tools = probe_shows_tools(self._render, self._dialect)

    def render(self, chat: Chat, tools: Sequence[Tool] = ()) -> str:
        """The conversation, up to where the assistant's next turn begins."""
        return self.render_prompt(chat, tools).text

    def render_prompt(
        self,
        chat: Chat,
        tools: Sequence[Tool] = (),
        *,
        continue_final_message: bool = False,
        add_generation_prompt: bool = True,
    ) -> Rendered:
        """Variables of the same names overrule the two switches, as they do in vLLM."""
        variables = {k: v for k, v in chat.variables.items() if k not in self._reserved}
        if reserved := sorted(self._reserved & chat.variables.keys()):
            log.warning("a request may not set the template variables %s; left out", reserved)
        if tools and not self._shows_tools:
            log.warning("a request offered tools, but the chat template does not show them")
        if "enable_thinking" in variables:
            variables.setdefault("thinking", variables["enable_thinking"])  # DeepSeek, Kimi.

        def render(messages: Sequence[Message], opens_turn: bool) -> str:
            switch = {"add_generation_prompt": opens_turn}
            return self._render(messages, tools, self._dialect, variables | switch)

        if _switch(variables, "continue_final_message", continue_final_message):
            return continue_message(render, chat.messages, self._reasoning)
        opens_turn = _switch(variables, "add_generation_prompt", add_generation_prompt)
        return Rendered(render(chat.messages, opens_turn))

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
            "add_generation_prompt": True,
            **(variables or {}),
            **self._special_tokens,
            "messages": write_history(messages, traits),
            "tools": list(tools) or None,
        }
        try:
            return (self._with_tools if tools else self._plain).render(context)
        except Exception as error:  # A template is a program, and can raise anything.
            raise InvalidRequest(f"the chat template rejected these messages: {error}") from error


def _switch(variables: Mapping[str, Any], name: str, default: bool) -> bool:
    if not isinstance(value := variables.get(name, default), bool):
        raise InvalidRequest(f"{name} in chat_template_kwargs must be true or false")
    return value
