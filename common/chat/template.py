"""The checkpoint's chat template."""

import contextlib
import logging
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

from ..engine import Modality
from ..errors import InvalidRequest, Unsupported
from ..parsing import Formats, choose_formats
from ..parsing.formats.syntax import for_prompt
from ..parsing.formats.tool_calls import GENERAL
from ..parsing.sample import Sample, best_fit
from .history import write_conversation
from .messages import Chat, Message, Tool
from .prefill import Rendered, continue_message
from .probe import QUESTION, probe_placeholder, probe_sample, probe_traits
from .reshape import media_order
from .sandbox import GLOBAL_NAMES, compile_template
from .source import ChatTemplateSource, split_template
from .traits import TemplateTraits

log = logging.getLogger(__name__)

EFFORTS = ("none", "minimal", "low", "medium", "high", "xhigh", "max")


class ChatTemplate:
    def __init__(
        self, source: ChatTemplateSource, special_tokens: Mapping[str, Any], **format_options: Any
    ) -> None:
        """`format_options` are those of `choose_formats`."""
        plain, self.source = split_template(source)
        """The template that handles tools, from which the output's formats are detected."""
        self._plain = compile_template(plain)
        self._with_tools = self._plain if plain is self.source else compile_template(self.source)
        self._special_tokens = special_tokens
        self._reserved = {"messages", "tools", *special_tokens, *GLOBAL_NAMES}
        traits = probe_traits(self.source, self._render)
        sample = probe_sample(self._render, traits)
        self.formats = choose_formats(self.source, sample=sample, **format_options)
        # The generation prompt shows what this checkpoint appends to its tags.
        written = for_prompt(self.formats.tool or traits.tool_format, sample.prompt)
        self._traits = replace(traits, tool_format=written)
        self._traits_with_tools = _fitted_to_parser(self._traits, self.formats, sample)
        self._reads_documents = "documents" in plain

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
        tools = tools and (chat.listed_tools or tools)
        variables = {k: v for k, v in chat.variables.items() if k not in self._reserved}
        if reserved := sorted(self._reserved & chat.variables.keys()):
            log.warning("a request may not set the template variables %s; left out", reserved)
        if "enable_thinking" in variables:
            variables.setdefault("thinking", variables["enable_thinking"])  # DeepSeek, Kimi.
        if variables.get("documents") and not self._reads_documents:
            raise Unsupported(
                "this chat template has no place for documents; put them in a message"
            )
        if (effort := variables.get("reasoning_effort")) in EFFORTS:
            variables["reasoning_effort"] = _nearest_effort(effort, self._efforts)

        def render(messages: Sequence[Message], opens_turn: bool) -> str:
            switch = {"add_generation_prompt": opens_turn}
            return self._render_somehow(messages, tools, variables | switch)

        if _switch(variables, "continue_final_message", continue_final_message):
            return continue_message(render, chat.messages, self.formats.reasoning)
        opens_turn = _switch(variables, "add_generation_prompt", add_generation_prompt)
        return Rendered(render(chat.messages, opens_turn))

    def media_order(self, messages: Sequence[Message], tools: Sequence[Tool]) -> list[int]:
        """Which of the messages' media items each placeholder in the prompt stands for."""
        return media_order(messages, self._traits_with_tools if tools else self._traits)

    def placeholder(self, modality: Modality) -> str:
        return probe_placeholder(self._render, self._traits, modality)

    @cached_property
    def _efforts(self) -> list[str]:
        """The levels of reasoning effort that the template does not refuse."""
        levels: list[str] = []
        for level in EFFORTS:
            with contextlib.suppress(InvalidRequest):
                variables = {"reasoning_effort": level, "enable_thinking": True, "thinking": True}
                self._render([QUESTION], (), self._traits, variables)
                levels.append(level)
        return levels

    def _render_somehow(
        self, messages: Sequence[Message], tools: Sequence[Tool], variables: Mapping[str, Any]
    ) -> str:
        """Probes cannot foresee every refusal, so a refused request is retried in plainer forms."""
        traits = self._traits_with_tools if tools else self._traits
        full = replace(traits, needs_full_schemas=bool(tools))
        plain = full.with_plain_history()
        forms = [traits, full, plain, replace(plain, tools="described") if tools else plain]
        errors: list[InvalidRequest] = []
        for index, form in enumerate(forms):
            try:
                if form not in forms[:index]:
                    return self._render(messages, tools, form, variables)
            except InvalidRequest as error:
                errors.append(error)
        raise errors[0]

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
            **write_conversation(messages, tools, traits),
        }
        try:
            return (self._with_tools if tools else self._plain).render(context)
        except Exception as error:  # A template is a program, and can raise anything.
            raise InvalidRequest(f"the chat template rejected these messages: {error}") from error


def _fitted_to_parser(traits: TemplateTraits, formats: Formats, sample: Sample) -> TemplateTraits:
    """A model imitates its prompt, so the prompt must show calls as the parser will read them."""
    if formats.tool is None:
        return traits
    if formats.tool.name == GENERAL:
        return replace(traits, tools="described", calls="in_content", takes_lone_results=False)
    fit = best_fit(sample, [formats.tool]) if sample.text else None
    return traits if fit and fit.is_exact else replace(traits, calls="in_content")


def _nearest_effort(effort: str, known: Sequence[str]) -> str:
    """Of two that are as near, the higher."""
    wanted = EFFORTS.index(effort)
    return min(
        reversed(known), key=lambda level: abs(EFFORTS.index(level) - wanted), default=effort
    )


def _switch(variables: Mapping[str, Any], name: str, default: bool) -> bool:
    if not isinstance(value := variables.get(name, default), bool):
        raise InvalidRequest(f"{name} in chat_template_kwargs must be true or false")
    return value
