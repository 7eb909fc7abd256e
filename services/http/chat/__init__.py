"""OpenAI's chat completions: request.py reads the body, and choice.py writes one choice."""

import asyncio
from typing import TYPE_CHECKING

from starlette.responses import Response

from ....common.pipeline.logprobs import describe_prompt_logprobs
from ....common.pipeline.request import Output
from ..shared.choices import ChoicesReply, ReplyKind
from ..shared.wire import JsonObject
from .choice import ChatChoice
from .request import ChatBody, read_request

if TYPE_CHECKING:
    from ....common.pipeline.model import Model

KIND = ReplyKind("chatcmpl", "chat.completion", "chat.completion.chunk")


async def create(model: "Model", body: ChatBody) -> Response:
    request = await asyncio.to_thread(read_request, body, model)
    reply = _ChatReply(model, body, [request], KIND, lambda i: ChatChoice(i, model.tokenizer))
    return await reply.respond()


class _ChatReply(ChoicesReply):
    def write_whole(self, sequences: dict[int, list[Output]]) -> JsonObject:
        reply = super().write_whole(sequences)
        # A chat has one prompt, so vLLM puts its logprobs beside the choices and not in each.
        if (entries := sequences[0][0].prompt.logprobs) is not None:
            reply["prompt_logprobs"] = describe_prompt_logprobs(entries, self._model.tokenizer)
        return reply
