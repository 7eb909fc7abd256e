"""The `enginebay.v1.Completion` servicer."""

import asyncio
from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import Any

import grpc

from ...common.constraints import Constraint
from ...common.engine import Sampling
from ...common.engine.tensor import Tensor
from ...common.errors import InvalidRequest
from ...common.pipeline.request import Output, Request
from ..grpc.rpc import add_service
from ..hosting.host import ModelHost
from . import completion_pb2 as pb

SERVICE = pb.DESCRIPTOR.services_by_name["Completion"]
REASONS = {"stop": pb.Finish.STOP, "length": pb.Finish.LENGTH}


def add_completion(server: grpc.aio.Server, host: ModelHost) -> str:
    return add_service(server, SERVICE, CompletionServicer(host), host)


class CompletionServicer:
    def __init__(self, host: ModelHost) -> None:
        self._host = host

    async def Complete(
        self, message: pb.CompleteRequest, context: Any
    ) -> AsyncGenerator[pb.CompleteChunk, None]:
        model = self._host.model
        request = await asyncio.to_thread(read_request, message)
        async with aclosing(model.generate(request)) as outputs:
            async for output in outputs:
                yield _write_chunk(output)


def read_request(message: pb.CompleteRequest) -> Request:
    sampling = message.sampling
    # The message's fields have the core's names, and one that is not set keeps the core's default.
    given = {
        field.name: value
        for field, value in sampling.ListFields()
        if field.has_presence and field.name in Sampling.__struct_fields__
    }
    return Request(
        prompt=_read_prompt(message),
        sampling=Sampling(
            **given,
            stop_token_ids=tuple(sampling.stop_token_ids),
            logit_bias=dict(sampling.logit_bias),
        ),
        stop=tuple(sampling.stop),
        ignore_eos=sampling.ignore_eos,
        constraint=Constraint.from_grammar(sampling.grammar) if sampling.grammar else None,
        adapter=message.adapter or None,
    )


def _read_prompt(message: pb.CompleteRequest) -> str | list[int] | Tensor:
    match message.WhichOneof("prompt"):
        case "text":
            return message.text
        case "token_ids":
            return list(message.token_ids.ids)
        case "embeddings":
            tensor = message.embeddings
            if len(tensor.shape) != 2:
                raise InvalidRequest(
                    "embeddings must have shape [tokens, hidden size], "
                    f"not {len(tensor.shape)} dimensions"
                )
            return Tensor(tensor.dtype, tuple(tensor.shape), tensor.data)
    raise InvalidRequest("there is no prompt; set text, token_ids or embeddings")


def _write_chunk(output: Output) -> pb.CompleteChunk:
    finish = output.finish_reason and pb.Finish(
        reason=REASONS[output.finish_reason],
        prompt_tokens=output.prompt.num_tokens,
        cached_tokens=output.prompt.num_cached_tokens,
        completion_tokens=output.num_tokens,
    )
    return pb.CompleteChunk(text=output.text, token_ids=output.token_ids, finish=finish)
