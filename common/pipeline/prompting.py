"""Turns messages or raw text, with their media, into what an engine takes."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from ..chat.escape import ControlTokenEscaper, encode_with_cuts, make_cuts_invisible
from ..chat.messages import Chat
from ..chat.prefill import Rendered
from ..config.schema import ModelConfig
from ..engine import EngineInfo, Feature, Media, Modality
from ..errors import InvalidRequest, Unsupported
from ..media.decode import decode_media
from ..media.frames import VIDEO_MARK, mark_videos, spread_videos
from ..media.placement import place_in_messages, place_in_text, write_slots
from .attachments import left_out, with_texts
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
        self._vocab_size = info.vocab_size
        self._takes_video = Feature.VIDEO in info.features
        self._control_tokens = codec.control_tokens
        self._escaper = ControlTokenEscaper(self._control_tokens)

    def encode(self, prompt: Chat | str, request: Request) -> EncodedPrompt:
        text, prefill = self._write(prompt, request)
        if prefill and self._is_encoder_decoder:
            raise Unsupported(
                f"{self._config.name} is an encoder-decoder model, which cannot continue a final "
                "assistant message; end the conversation with the user's message"
            )
        self._tokenizer.check_fits(text, self._context_length, for_encoder=self._is_encoder_decoder)
        decoded = decode_media(request.media, self._config.limits)
        media = tuple(decoded.values())
        if len(media) < len(request.media):
            lost = ((i, item) for i, item in enumerate(request.media) if i not in decoded)
            notes = {i: left_out(item, "it is damaged or too large") for i, item in lost}
            request = with_texts(request, notes)
            assert isinstance(request.prompt, Chat)
            prompt = request.prompt
            text, prefill = self._write(prompt, request)
        if len(media) > 1 and self._template and isinstance(prompt, Chat):
            order = self._template.media_order(prompt.messages, request.active_tools)
            media = tuple(media[index] for index in order) or media  # LocalAI's have no slots.
        if not self._takes_video and any(item.modality == "video" for item in media):
            text, media = spread_videos(text, media, self._placeholder("image"))
        token_ids = self._tokenize(prompt, text)
        self._check_embedded(token_ids, media)
        bos = self._tokenizer.info.special_tokens.get("bos_token", "")
        if token_ids[:1] == [self._tokenizer.info.bos_id]:
            text = bos + text.removeprefix(bos)
        return EncodedPrompt(
            token_ids, make_cuts_invisible(text), media, make_cuts_invisible(prefill)
        )

    def tokenize(self, prompt: Chat | str, request: Request, is_bare: bool = False) -> list[int]:
        """The ids of the prompt's text, even past the context. Bare text gets no BOS added."""
        text, _ = self._write(prompt, replace(request, media=()))
        self._config.limits.check("max_text_chars", len(text), "characters")
        if is_bare and isinstance(prompt, str):
            return self._tokenizer.encode(text, add_special_tokens=False)
        return self._tokenize(prompt, text)

    def _tokenize(self, prompt: Chat | str, text: str) -> list[int]:
        if isinstance(prompt, str):
            return self._tokenizer.encode(text)
        token_ids = encode_with_cuts(self._tokenizer, text)
        return self._tokenizer.framed(token_ids) if self._frames_chats else token_ids

    def _check_embedded(self, token_ids: list[int], media: Sequence[Media]) -> None:
        """A placeholder needs no embedding, since its media take its place."""
        placeholders = "".join(map(self._placeholder, {item.modality for item in media}))
        exempt = self._tokenizer.encode(placeholders, add_special_tokens=False) if media else ()
        self._tokenizer.check_embedded(set(token_ids).difference(exempt), self._vocab_size)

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
        messages = self._escaper.escape(prompt.messages)
        # Tools are described by whoever wrote them, such as an MCP server.
        tools = self._escaper.in_json(request.active_tools)
        prompt = replace(prompt, listed_tools=self._escaper.in_json(prompt.listed_tools))
        if items:
            # Only the template may write a placeholder. A reply about SVG's <image> is text too.
            marks = " ".join(placeholders.values())
            escaper = ControlTokenEscaper([each for each in self._control_tokens if each in marks])
            messages = place_in_messages([*map(escaper.escape_everywhere, messages)], items)
            messages = messages if self._takes_video else mark_videos(messages)
            if self._config.checkpoint.projector and not self._template.placeholder("image"):
                messages = write_slots(messages, placeholders)  # Its template knows only text.
        variables = dict(prompt.variables)
        if "documents" in variables:  # They are retrieved from anywhere, like a tool's results.
            variables["documents"] = self._escaper.in_json(variables["documents"])
        return self._template.render_prompt(
            replace(prompt, messages=messages, variables=variables),
            tools,
            continue_final_message=request.continue_final_message,
            add_generation_prompt=request.add_generation_prompt,
        )

    def _placeholder(self, modality: Modality) -> str:
        if modality == "video" and not self._takes_video:
            return VIDEO_MARK
        if self._template and (placeholder := self._template.placeholder(modality)):
            return placeholder
        if projector := self._config.checkpoint.projector:
            return projector.placeholders.get(modality, "")
        hf_config = self._config.checkpoint.hf_config
        token_id = hf_config.get(f"{modality}_token_id", hf_config.get(f"{modality}_token_index"))
        return "" if token_id is None else self._tokenizer.token_text(token_id)
