"""The `TrtllmService` servicer."""

import asyncio
import hashlib
from collections.abc import AsyncGenerator, Iterator
from contextlib import aclosing, contextmanager
from typing import TYPE_CHECKING, Any, cast

import grpc
from smg_grpc_proto.generated import common_pb2
from smg_grpc_proto.generated import trtllm_service_pb2 as pb

from ...backends.process.supervisor import SupervisedEngine
from ...common.engine import Feature
from ...common.errors import EnginebayError, EngineDead, Interrupted, InvalidRequest, NotLoaded
from ..grpc.floats import merge_floats
from ..grpc.rpc import add_service
from ..hosting.host import ModelHost
from .generation import Generation
from .kv_events import NoEvents, write_batch
from .request import refuse_unsupported
from .tokenizer_bundle import zip_tokenizer

if TYPE_CHECKING:
    from ...common.pipeline.model import Model

SERVICE = pb.DESCRIPTOR.services_by_name["TrtllmService"]
CHUNK_BYTES = 1 << 19
FEATURE_NAMES = {Feature.GRAMMAR: "guided_decoding"}


class NoModel(EnginebayError):
    grpc_status = "UNAVAILABLE"


def add_router(server: grpc.aio.Server, host: ModelHost) -> str:
    return add_service(server, SERVICE, RouterServicer(host), host)


class RouterServicer:
    def __init__(self, host: ModelHost) -> None:
        self._host = host
        self._generations: dict[Generation, str] = {}
        """The open generations and their request ids. Callers choose those, and may repeat one."""

    async def Generate(
        self, request: pb.GenerateRequest, context: Any
    ) -> AsyncGenerator[pb.GenerateResponse, None]:
        with self._model() as model:
            generation = Generation(request, model)
            self._generations[generation] = request.request_id
            try:
                async with aclosing(generation.responses()) as responses:
                    async for response in responses:
                        yield response
            finally:
                del self._generations[generation]
                generation.abort()

    async def Abort(self, request: pb.AbortRequest, context: Any) -> pb.AbortResponse:
        found = [each for each, id in self._generations.items() if id == request.request_id]
        for generation in found:
            generation.abort()
        message = "aborted" if found else "no open request has this id"
        return pb.AbortResponse(success=bool(found), message=message)

    async def Embed(self, request: pb.EmbedRequest, context: Any) -> pb.EmbedResponse:
        with self._model() as model:
            from ...common.tasks.embedding import embed

            refuse_unsupported(request)
            if not (token_ids := list(request.tokenized.input_token_ids)):
                raise InvalidRequest("tokenized.input_token_ids is empty; send some token ids")
            result = await embed(model, token_ids)
        response = pb.EmbedResponse(request_id=request.request_id, prompt_tokens=result.num_tokens)
        merge_floats(response, "embedding", result.vectors)
        return response

    async def HealthCheck(
        self, request: pb.HealthCheckRequest, context: Any
    ) -> pb.HealthCheckResponse:
        try:
            with self._model():
                return pb.HealthCheckResponse(status="OK")
        except (NoModel, EngineDead) as error:
            # smg registers a worker at its first answer of any kind, and asks for the model's name
            # only then. So there must be no answer until there is a name.
            if self._host.is_loading:
                raise
            return pb.HealthCheckResponse(status=str(error))

    async def GetModelInfo(
        self, request: pb.GetModelInfoRequest, context: Any
    ) -> pb.GetModelInfoResponse:
        with self._model() as model:
            config, info = model.config, model.info
        shape = config.checkpoint.text_config
        features = [FEATURE_NAMES.get(each, each.name.lower()) for each in info.features]
        return pb.GetModelInfoResponse(
            model_id=config.name,
            max_input_len=info.context_length - 1,
            max_seq_len=info.context_length,
            max_batch_size=config.settings.max_num_seqs,
            vocab_size=info.vocab_size,
            hidden_size=info.hidden_size,
            num_layers=shape.get("num_hidden_layers"),
            num_heads=shape.get("num_attention_heads"),
            supported_features=sorted([*features, "lora"] if config.adapters else features),
        )

    async def GetServerInfo(
        self, request: pb.GetServerInfoRequest, context: Any
    ) -> pb.GetServerInfoResponse:
        with self._model() as model:
            config = model.config
        tensor = config.settings.tensor_parallel_size or 1
        pipeline = config.settings.pipeline_parallel_size or 1
        sequence = int(config.engine_args.get("context_parallel_size") or 1)
        return pb.GetServerInfoResponse(
            version=model.info.version,
            backend=config.engine,
            tensor_parallel_size=tensor,
            pipeline_parallel_size=pipeline,
            context_parallel_size=sequence,
            world_size=tensor * pipeline * sequence,
        )

    async def GetTokenizer(
        self, request: common_pb2.GetTokenizerRequest, context: Any
    ) -> AsyncGenerator[common_pb2.GetTokenizerChunk, None]:
        with self._model() as model:
            data = await asyncio.to_thread(zip_tokenizer, model.config)
            self._host.check_files()
        for start in range(0, len(data), CHUNK_BYTES):
            end = start + CHUNK_BYTES
            sha256 = hashlib.sha256(data).hexdigest() if end >= len(data) else ""
            yield common_pb2.GetTokenizerChunk(data=data[start:end], sha256=sha256)

    async def SubscribeKvEvents(
        self, request: common_pb2.SubscribeKvEventsRequest, context: Any
    ) -> AsyncGenerator[common_pb2.KvEventBatch, None]:
        """Each stream begins with a clearing and the whole cache, so none needs a replay."""
        with self._model() as model:
            if Feature.CACHE_EVENTS not in model.info.features:
                raise NoEvents(
                    f"{model.config.name} on {model.config.engine} sends no KV cache events; they "
                    "need a prefix cache, and no kv_events_config of your own"
                )
            number = request.start_sequence_number
            async with aclosing(cast(SupervisedEngine, model.engine).follow_cache()) as batches:
                async for events in batches:
                    yield write_batch(number := (number + 1) % 2**64, events)

    @contextmanager
    def _model(self) -> Iterator["Model"]:
        """Without a model, give the status on which smg tries another worker.

        It would take the usual one, FAILED_PRECONDITION, for its client's mistake.
        """
        try:
            yield self._host.model
        except (NotLoaded, Interrupted) as error:
            raise NoModel(str(error)) from None
