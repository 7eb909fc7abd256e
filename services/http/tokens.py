"""Text or messages to token ids and back, in vLLM's shapes."""

import asyncio
from contextlib import aclosing
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from starlette.responses import Response

from ...common.chat.messages import Chat, read_tools
from ...common.engine import Sampling
from ...common.errors import InvalidRequest
from ...common.pipeline.request import Request
from .body import Body, Int64
from .chat.request import MessageBody, read_messages
from .models import choose_adapter
from .wire import Json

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
    return await asyncio.to_thread(_tokenize, model, body)


async def detokenize(model: "Model", body: DetokenizeBody) -> Response:
    choose_adapter(body.model, model.config)
    model.config.limits.check("max_text_chars", len(body.tokens), "tokens")

    def decode() -> Json:
        model.validator.check_token_ids(body.tokens, "tokens")
        return Json({"prompt": model.tokenizer.decode(body.tokens)})

    return await asyncio.to_thread(decode)


async def count_prompt_tokens(model: "Model", request: Request) -> int:
    """What the usage of `request` would count as its input."""
    model.validator.check_request(request)
    if not request.media:
        return len(await asyncio.to_thread(_encode_chat, model, request))
    # Only the engine knows how many tokens a media item becomes, so it has to read the prompt.
    probe = replace(request, sampling=Sampling(max_tokens=1), constraint=None)
    async with aclosing(model.generate(probe)) as outputs:
        return [output.prompt.num_tokens async for output in outputs][-1]


def _tokenize(model: "Model", body: TokenizeBody) -> Json:
    if body.prompt is not None and body.messages is None:
        model.config.limits.check("max_text_chars", len(body.prompt), "characters")
        add = body.add_special_tokens is not False
        token_ids = model.tokenizer.encode(body.prompt, add_special_tokens=add)
    elif body.messages is not None and body.prompt is None:
        token_ids = _encode_chat(model, _read_chat(body, body.messages))
    else:
        raise InvalidRequest("send either prompt or messages")
    pieces = [*map(model.tokenizer.piece, token_ids)] if body.return_token_strs else None
    sizes = {"count": len(token_ids), "max_model_len": model.info.context_length}
    return Json(sizes | {"tokens": token_ids, "token_strs": pieces})


def _read_chat(body: TokenizeBody, messages: list[MessageBody]) -> Request:
    if body.add_special_tokens:
        raise InvalidRequest("the chat template writes special tokens; omit add_special_tokens")
    return Request(
        prompt=Chat(read_messages(messages)[0], body.chat_template_kwargs),
        tools=read_tools(body.tools, "tools"),
        add_generation_prompt=body.add_generation_prompt,
        continue_final_message=body.continue_final_message,
    )


def _encode_chat(model: "Model", request: Request) -> list[int]:
    assert isinstance(request.prompt, Chat)
    model.config.limits.check("max_tools", len(request.tools), "tools")
    return model.planner.prompts.tokenize(request.prompt, request)
