"""Turns any kind of prompt into what an engine takes."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from .chat.escape import ControlTokenEscaper, make_cuts_invisible, split_at_cuts
from .chat.messages import Chat
from .chat.template import ChatTemplate
from .config.schema import ModelConfig
from .engine import Modality
from .errors import InvalidRequest
from .media.placement import place_in_messages, place_in_text
from .request import Request
from .text.tokenizer import Tokenizer


@dataclass(frozen=True, slots=True)
class EncodedPrompt:
    token_ids: list[int]
    text: str
    """With the special tokens that encoding added."""


class PromptEncoder:
    def __init__(
        self,
        config: ModelConfig,
        tokenizer: Tokenizer,
        template: ChatTemplate | None,
        context_length: int,
    ) -> None:
        self._config = config
        self._tokenizer = tokenizer
        self._template = template
        self._context_length = context_length
        self._escaper = ControlTokenEscaper(tokenizer.control_tokens)

    def encode_text(self, text: str, items: Sequence[Modality] = ()) -> EncodedPrompt:
        if items:
            text = place_in_text(text, items, self._placeholders(items))
        self._tokenizer.check_fits(text, self._context_length)
        token_ids = self._tokenizer.encode(text)
        bos = self._tokenizer.hf.bos_token
        if token_ids[:1] == [self._tokenizer.hf.bos_token_id]:
            text = bos + text.removeprefix(bos)
        return EncodedPrompt(token_ids, text)

    def encode_chat(self, chat: Chat, request: Request) -> EncodedPrompt:
        text = self._render(chat, request)
        self._tokenizer.check_fits(text, self._context_length)
        return EncodedPrompt(self._encode_rendered(text), make_cuts_invisible(text))

    def tokenize(self, request: Request) -> list[int]:
        """The prompt's ids, whether or not they fit the context."""
        prompt = request.prompt
        text = self._render(prompt, request) if isinstance(prompt, Chat) else str(prompt)
        self._config.limits.check("max_text_chars", len(text), "characters")
        is_chat = isinstance(prompt, Chat)
        return self._encode_rendered(text) if is_chat else self._tokenizer.encode(text)

    def _render(self, chat: Chat, request: Request) -> str:
        if self._template is None:
            raise InvalidRequest(
                f"{self._config.name} has no chat template; supply one with the option "
                "chat_template:FILE, or send a raw prompt (use_tokenizer_template: false)"
            )
        if not chat.messages:
            raise InvalidRequest("there are no messages; send at least one")
        items: list[Modality] = [item.modality for item in request.media]
        placeholders = self._placeholders(items)
        messages = self._escaper.escape(chat.messages, keep=" ".join(placeholders.values()))
        if items:
            messages = place_in_messages(messages, items, placeholders)
        return self._template.render(replace(chat, messages=messages), request.active_tools)

    def _encode_rendered(self, text: str) -> list[int]:
        """The template wrote its own special tokens, so none are added."""
        return [
            token_id
            for piece in split_at_cuts(text)
            for token_id in self._tokenizer.encode(piece, add_special_tokens=False)
        ]

    def _placeholders(self, items: Sequence[Modality]) -> dict[Modality, str]:
        return {modality: self._placeholder(modality) for modality in dict.fromkeys(items)}

    def _placeholder(self, modality: Modality) -> str:
        if self._template and (placeholder := self._template.placeholder(modality)):
            return placeholder
        hf_config = self._config.checkpoint.hf_config
        token_id = hf_config.get(f"{modality}_token_id", hf_config.get(f"{modality}_token_index"))
        return "" if token_id is None else self._tokenizer.token_text(token_id)
