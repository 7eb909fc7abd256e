"""Text or messages to token ids and back, in vLLM's shapes."""

import asyncio
from typing import TYPE_CHECKING, Any

from starlette.responses import Response

from ...common.chat.messages import Chat, read_tools
from ...common.errors import InvalidRequest
from ...common.pipeline.request import Request
from .chat.request import MessageBody, read_messages
from .shared.body import Body, Int64
from .shared.models import choose_adapter
from .shared.prompt_tokens import encode_chat
from .shared.wire import Json

if TYPE_CHECKING:
    from ...common.pipeline.model import Model


class TokenizeBody(Body, kw_only=True):
    prompt: str | None = None
    messages: list[MessageBody] | None = None
    tools: Any = None
    chat_template_kwargs: dict[str, Any] = {}
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    add_special_tokens: bool | None = None
    """By default a prompt gets them, and messages have only those that the template writes."""
    return_token_strs: bool = False


class DetokenizeBody(Body, kw_only=True):
    tokens: list[Int64]


async def tokenize(model: "Model", body: TokenizeBody) -> Response:
    choose_adapter(body.model, model.config)
    if (body.prompt is None) == (body.messages is None):
        raise InvalidRequest("send either prompt or messages")
    chat = None
    if body.messages is not None:
        chat = await model.attachments.read(
            await asyncio.to_thread(_read_chat, body, body.messages)
        )
    return await asyncio.to_thread(_tokenize, model, body, chat)


async def detokenize(model: "Model", body: DetokenizeBody) -> Response:
    choose_adapter(body.model, model.config)
    model.config.limits.check("max_text_chars", len(body.tokens), "tokens")

    def decode() -> Json:
        model.validator.check_token_ids(body.tokens, "tokens")
        return Json({"prompt": model.tokenizer.decode(body.tokens)})

    return await asyncio.to_thread(decode)


def _tokenize(model: "Model", body: TokenizeBody, chat: Request | None) -> Json:
    if chat:
        token_ids = encode_chat(model, chat)
    else:
        prompt, add = body.prompt or "", body.add_special_tokens is not False
        model.config.limits.check("max_text_chars", len(prompt), "characters")
        token_ids = model.tokenizer.encode(prompt, add_special_tokens=add)
    pieces = [*map(model.tokenizer.piece, token_ids)] if body.return_token_strs else None
    sizes = {"count": len(token_ids), "max_model_len": model.info.context_length}
    return Json(sizes | {"tokens": token_ids, "token_strs": pieces})


def _read_chat(body: TokenizeBody, messages: list[MessageBody]) -> Request:
    if body.add_special_tokens:
        raise InvalidRequest("the chat template writes special tokens; omit add_special_tokens")
    turns, media = read_messages(messages)
    return Request(
        prompt=Chat(turns, body.chat_template_kwargs),
        media=media,
        tools=read_tools(body.tools, "tools"),
        add_generation_prompt=body.add_generation_prompt,
        continue_final_message=body.continue_final_message,
    )
