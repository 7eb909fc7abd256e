"""The `Backend` servicer."""

import asyncio
import contextlib
import logging
from collections.abc import AsyncGenerator
from typing import TYPE_CHECKING, Any

import grpc
import psutil
from msgspec.structs import replace

from ....common.chat.messages import Chat
from ....common.config import untrusted
from ....common.errors import Forbidden, LoadError, NotServed, WrongModel
from ....common.loopback import is_loopback
from ....common.pipeline.request import Request
from ...grpc.relay import Forward
from ...grpc.rpc import add_service, peer_host
from ...hosting.config import ServerConfig
from ...hosting.host import ModelHost
from .. import backend_pb2 as pb
from ..config.model_options import read_model_options
from ..config.models_dir import find_definitions
from ..handover.reasons import check_served, find_stock_backend, stock_name
from ..handover.stock import StockBackend, StockLoadError
from ..registration.backends_dir import find_backends_dir
from .metadata import describe_model
from .predict_options import read_predict_options
from .prompts import Prompts, read_prompts
from .replies import ReplyWriter

if TYPE_CHECKING:
    from ....common.pipeline.model import Model

log = logging.getLogger(__name__)

SERVICE = pb.DESCRIPTOR.services_by_name["Backend"]


def add_backend(server: grpc.aio.Server, host: ModelHost, config: ServerConfig) -> str:
    return add_service(server, SERVICE, BackendServicer(host, config), host)


def route_handed_over(host: ModelHost, method: str) -> Forward | None:
    """A stock backend gets every call of the service, known to us or not, but those that end it."""
    service, _, name = method[1:].partition("/")
    is_forwarded = service == SERVICE.full_name and name not in ("LoadModel", "Free")
    return host.delegate.forward if host.delegate and is_forwarded else None


class BackendServicer:
    def __init__(self, host: ModelHost, config: ServerConfig) -> None:
        self._host = host
        self._config = config
        self._prompts = Prompts()

    async def Health(self, request: pb.HealthMessage, context: Any) -> pb.Reply:
        return pb.Reply(message=b"OK")

    async def LoadModel(self, options: pb.ModelOptions, context: Any) -> pb.Result:
        self._check_may_change_model()
        try:
            await self._load(options, context)
        except LoadError as error:
            log.error("cannot load %s: %s", options.Model, error)
            if isinstance(error, StockLoadError) and error.code != grpc.StatusCode.OK:
                context.set_code(error.code)
                context.set_details(str(error))
            return pb.Result(success=False, message=str(error))
        return pb.Result(success=True, message="Model loaded")

    async def Free(self, request: pb.HealthMessage, context: Any) -> pb.Result:
        self._check_may_change_model()
        if delegate := self._host.delegate:
            await delegate.free(context.invocation_metadata())
        await self._host.free()
        return pb.Result(success=True, message="Model freed")

    async def Predict(self, options: pb.PredictOptions, context: Any) -> pb.Reply:
        model, request = await self._read(options)
        writer = ReplyWriter(options, request, model, self._prompts)
        return writer.collect([reply async for reply in _generate(model, request, writer)])

    async def PredictStream(
        self, options: pb.PredictOptions, context: Any
    ) -> AsyncGenerator[pb.Reply, None]:
        model, request = await self._read(options)
        writer = ReplyWriter(options, request, model, self._prompts)
        async with contextlib.aclosing(_generate(model, request, writer)) as replies:
            async for reply in replies:
                yield reply

    async def Embedding(self, options: pb.PredictOptions, context: Any) -> pb.EmbeddingResult:
        model = self._model_for(options.ModelIdentity)
        from .tasks import answer_embedding

        return await answer_embedding(model, options)

    async def Rerank(self, request: pb.RerankRequest, context: Any) -> pb.RerankResult:
        model = self._model_for(request.ModelIdentity)
        from .tasks import answer_rerank

        return await answer_rerank(model, request)

    async def Score(self, request: pb.ScoreRequest, context: Any) -> pb.ScoreResponse:
        model = self._model_for(request.ModelIdentity)
        from .tasks import answer_score

        return await answer_score(model, request)

    async def TokenClassify(
        self, request: pb.TokenClassifyRequest, context: Any
    ) -> pb.TokenClassifyResponse:
        model = self._model_for(request.ModelIdentity)
        from .tasks import answer_token_classify

        return await answer_token_classify(model, request)

    async def TokenizeString(
        self, options: pb.PredictOptions, context: Any
    ) -> pb.TokenizationResponse:
        model, request = await self._read(options)
        chat = request.prompt if options.UseTokenizerTemplate else None
        prompt = chat if isinstance(chat, Chat) else options.Prompt
        is_bare = model.config.checkpoint.is_gguf  # Of the stock backends, llama-cpp adds no BOS.
        token_ids = await asyncio.to_thread(
            model.planner.prompts.tokenize, prompt, request, is_bare
        )
        return pb.TokenizationResponse(length=len(token_ids), tokens=token_ids)

    async def Detokenize(
        self, request: pb.DetokenizeRequest, context: Any
    ) -> pb.DetokenizeResponse:
        model = self._host.model
        model.config.limits.check("max_text_chars", len(request.tokens), "tokens")
        model.validator.check_token_ids(request.tokens, "tokens")
        text = await asyncio.to_thread(model.tokenizer.decode, request.tokens)
        return pb.DetokenizeResponse(content=text)

    async def ModelMetadata(
        self, options: pb.ModelOptions, context: Any
    ) -> pb.ModelMetadataResponse:
        return describe_model(self._host.model)

    async def Status(self, request: pb.HealthMessage, context: Any) -> pb.StatusResponse:
        host, states = self._host, pb.StatusResponse
        memory = _measure_memory()
        if host.is_ready:
            memory.breakdown.update(host.model.info.memory)
            state = states.BUSY if host.model.num_requests else states.READY
        elif host.is_loading:
            state = states.BUSY
        else:
            has_failed = host.last_load_failed or host.failure.done()
            state = states.ERROR if has_failed else states.UNINITIALIZED
        return pb.StatusResponse(state=state, memory=memory)

    async def GetMetrics(self, request: pb.MetricsRequest, context: Any) -> pb.MetricsResponse:
        totals = self._host.model.totals
        return pb.MetricsResponse(
            tokens_per_second=totals.tokens_per_second,
            tokens_generated=totals.generated_tokens % 2**31,  # The fields are int32.
            prompt_tokens_processed=totals.prompt_tokens % 2**31,
        )

    async def _load(self, options: pb.ModelOptions, context: Any) -> None:
        host, config = self._host, self._config
        is_local = is_loopback(peer_host(context))
        may_run_code = bool(config.token or config.trusts_remote_callers or is_local)
        definitions = await asyncio.to_thread(find_definitions, options.ModelPath, options.Model)
        try:
            await asyncio.to_thread(
                check_served, options, host.engine, find_backends_dir(), definitions
            )
            await host.load(replace(read_model_options(options), may_run_code=may_run_code))
            self._prompts = read_prompts(options, definitions, host.model)
        except NotServed as error:
            if not may_run_code:
                untrusted.refuse(f"{error.reason}. A hand-over to a stock backend")
            await self._hand_over(options, error.reason, context.invocation_metadata())

    async def _hand_over(self, options: pb.ModelOptions, reason: str, metadata: Any) -> None:
        host = self._host
        try:
            name = stock_name(options, host.engine)
            folder = find_stock_backend(find_backends_dir(), name, reason)
        except LoadError:
            host.last_load_failed = True
            raise
        log.info("%s, so %s goes to %s", reason, options.Model, folder)
        await host.hand_over(
            options, lambda: StockBackend.start(folder, options, self._config.token, metadata)
        )

    async def _read(self, options: pb.PredictOptions) -> tuple["Model", Request]:
        model = self._model_for(options.ModelIdentity)
        return model, await asyncio.to_thread(read_predict_options, options, model, self._prompts)

    def _model_for(self, identity: str) -> "Model":
        model = self._host.model
        loaded = model.config.identity
        if identity and loaded and identity != loaded:
            # LocalAI recognises this case by both the status and these first words.
            raise WrongModel(f"model identity mismatch: loaded {loaded!r}, asked for {identity!r}")
        return model

    def _check_may_change_model(self) -> None:
        # These peers send no token, so their port is open to all.
        if (self._config.router or self._config.encoder) and not self._config.token:
            raise Forbidden(
                "a router worker or encoder without a token keeps the model that it started "
                "with; restart it, or set LOCALAI_GRPC_AUTH_TOKEN"
            )


async def _generate(
    model: "Model", request: Request, writer: ReplyWriter
) -> AsyncGenerator[pb.Reply, None]:
    async with contextlib.aclosing(model.generate(request)) as outputs:
        async for output in outputs:
            if (reply := writer.step(output)) is not None:
                yield reply
    yield await asyncio.to_thread(writer.close) if request.sampling.logprobs else writer.close()


def _measure_memory() -> pb.MemoryUsageData:
    front = psutil.Process()
    resident = {"front": front.memory_info().rss, "engine": 0}
    for child in front.children(recursive=True):
        with contextlib.suppress(psutil.Error):
            resident["engine"] += child.memory_info().rss
    return pb.MemoryUsageData(total=sum(resident.values()), breakdown=resident)
