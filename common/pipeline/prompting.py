"""Turns messages or raw text, with their media, into what an engine takes."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

from ..chat.escape import ControlTokenEscaper, encode_with_cuts, make_cuts_invisible
from ..chat.messages import Chat
from ..chat.prefill import Rendered
from ..config.schema import ModelConfig
from ..engine import EngineInfo, Feature, Media, Modality
from ..errors import InvalidRequest, Unsupported
from ..media.decode import decode_media
from ..media.frames import VIDEO_MARK, mark_videos, spread_videos
from ..media.placement import place_in_messages, place_in_text
from .codec import Codec
from .request import Request


@dataclass(frozen=True, slots=True)
class EncodedPrompt:
    token_ids: list[int]
    text: str = ""
    """With the special tokens that encoding added."""
    media: tuple[Media, ...] = ()
    prefill: str = ""
    """The end of `text` that the request wrote of the assistant's turn."""

    @property
    def head(self) -> str:
        return self.text.removesuffix(self.prefill)


class PromptEncoder:
    def __init__(self, config: ModelConfig, codec: Codec, info: EngineInfo) -> None:
        self._config = config
        self._tokenizer = codec.tokenizer
        self._template = codec.template
        self._frames_chats = codec.frames_chats
        self._is_encoder_decoder = info.is_encoder_decoder
        self._context_length = info.context_length
        self._takes_video = Feature.VIDEO in info.features
        self._escaper = ControlTokenEscaper(codec.tokenizer.control_tokens)

    def encode(self, prompt: Chat | str, request: Request) -> EncodedPrompt:
        text, prefill = self._write(prompt, request)
        if prefill and self._is_encoder_decoder:
            raise Unsupported(
                f"{self._config.name} is an encoder-decoder model, which cannot continue a final "
                "assistant message; end the conversation with the user's message"
            )
        self._tokenizer.check_fits(text, self._context_length, for_encoder=self._is_encoder_decoder)
        media = decode_media(request.media, self._config.limits)
        if not self._takes_video and any(item.modality == "video" for item in media):
            text, media = spread_videos(text, media, self._placeholder("image"))
        token_ids = self._tokenize(prompt, text)
        bos = self._tokenizer.facts.special_tokens.get("bos_token", "")
        if token_ids[:1] == [self._tokenizer.facts.bos_id]:
            text = bos + text.removeprefix(bos)
        return EncodedPrompt(token_ids, make_cuts_invisible(text), media, prefill)

    def tokenize(self, prompt: Chat | str, request: Request) -> list[int]:
        """The ids of the prompt's text, whether or not they fit the context."""
        text, _ = self._write(prompt, replace(request, media=()))
        self._config.limits.check("max_text_chars", len(text), "characters")
        return self._tokenize(prompt, text)

    def _tokenize(self, prompt: Chat | str, text: str) -> list[int]:
        if isinstance(prompt, str):
            return self._tokenizer.encode(text)
        token_ids = encode_with_cuts(self._tokenizer, text)
        return self._tokenizer.framed(token_ids) if self._frames_chats else token_ids

    def _write(self, prompt: Chat | str, request: Request) -> Rendered:
        items: list[Modality] = [item.modality for item in request.media]
        placeholders: Mapping[Modality, str] = {
            kind: self._placeholder(kind) for kind in set(items)
        }
        if isinstance(prompt, str):
            return Rendered(place_in_text(prompt, items, placeholders) if items else prompt)
        if self._template is None:
            raise InvalidRequest(
                f"{self._config.name} has no chat template; supply one with the option "
                "chat_template:FILE, or send a raw prompt (use_tokenizer_template: false)"
            )
        self._config.limits.check("max_messages", len(prompt.messages), "messages")
        if not prompt.messages:
            raise InvalidRequest("there are no messages; send at least one")
        messages = self._escaper.escape(prompt.messages, keep=" ".join(placeholders.values()))
        if items:
            messages = place_in_messages(messages, items, placeholders)
            messages = messages if self._takes_video else mark_videos(messages)
        return self._template.render_prompt(
            replace(prompt, messages=messages),
            request.active_tools,
            continue_final_message=request.continue_final_message,
            add_generation_prompt=request.add_generation_prompt,
        )

    def _placeholder(self, modality: Modality) -> str:
        if modality == "video" and not self._takes_video:
            return VIDEO_MARK
        if self._template and (placeholder := self._template.placeholder(modality)):
            return placeholder
        hf_config = self._config.checkpoint.hf_config
        token_id = hf_config.get(f"{modality}_token_id", hf_config.get(f"{modality}_token_index"))
        return "" if token_id is None else self._tokenizer.token_text(token_id)
