"""OpenAI's text completions: request.py reads the body, and choice.py writes one choice."""

import asyncio
from collections.abc import AsyncGenerator
from contextlib import aclosing
from dataclasses import replace
from typing import TYPE_CHECKING

from starlette.responses import Response

from ....common.pipeline.request import Output
from ..choices import ChoicesReply, ReplyKind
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
    """For `max_tokens: 0`. An engine generates at least one token, which is dropped here."""

    async def outputs(self) -> AsyncGenerator[Output, None]:
        async with aclosing(super().outputs()) as outputs:
            async for output in outputs:
                if output.finish_reason:
                    nothing = {"token_ids": [], "text": "", "logprobs": [], "num_tokens": 0}
                    yield replace(output, **nothing, finish_reason="length", matched_stop=None)
