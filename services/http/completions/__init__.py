"""OpenAI's text completions: request.py reads the body, and choice.py writes one choice."""

import asyncio
from collections.abc import AsyncGenerator
from typing import TYPE_CHECKING

from starlette.responses import Response

from ....common.pipeline.request import Output
from ..shared.choices import ChoicesReply, ReplyKind
from ..shared.generation import without_tokens
from .choice import TextChoice
from .request import TextBody, read_requests

if TYPE_CHECKING:
    from ....common.pipeline.model import Model

KIND = ReplyKind("cmpl", "text_completion", "text_completion")


async def create(model: "Model", body: TextBody) -> Response:
    requests = await asyncio.to_thread(read_requests, body, model)

    def new_choice(index: int) -> TextChoice:
        return TextChoice(index, model.tokenizer, body, requests[index // body.n].prompt)

    reply = _PromptOnlyReply if body.is_prompt_only else ChoicesReply
    return await reply(model, body, requests, KIND, new_choice).respond()


class _PromptOnlyReply(ChoicesReply):
    def outputs(self) -> AsyncGenerator[Output, None]:
        return without_tokens(super().outputs())
