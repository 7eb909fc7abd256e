# pyright: reportMissingImports=false
"""Implements `Engine` on SGLang's tokenizer manager, which talks to its scheduler processes."""

import asyncio
import itertools
import signal
import tempfile
from collections.abc import AsyncGenerator, Iterator
from contextlib import aclosing, contextmanager
from typing import Any

import psutil
from msgspec.structs import replace
from sglang.srt.managers.embed_types import PositionalEmbeds
from sglang.srt.managers.io_struct import GenerateReqInput
from sglang.srt.runtime_context import (
    get_device,
    get_disagg,
    get_memory,
    get_parallel,
    get_schedule,
    get_spec,
)
from starlette.exceptions import HTTPException

from ...common.config.schema import ModelConfig
from ...common.engine import (
    Engine,
    EngineInfo,
    Feature,
    GenerateRequest,
    PoolRequest,
    Sampling,
    Step,
)
from ...common.engine.disaggregation import Bootstrap
from ...common.engine.reports import CacheEvent, Usage
from ...common.engine.tensor import Tensor
from ...common.errors import EnginebayError, EngineDead, EngineError, InvalidRequest, Unsupported
from ...common.text.tokenizer import Tokenizer
from ..shared.audio import check_audio
from ..shared.cache_events import CacheEventReader, endpoint_for
from ..shared.generation_rules import RULES_KEY, encode_rules
from ..shared.tensors import dtype_name, from_torch, to_torch
from ..shared.versions import installed_version
from .errors import from_status
from .launch import launch
from .logit_processor import Penalties
from .media import media_features, media_fields
from .patches.guest import PoolInput
from .patches.pooling import PER_TOKEN_PREFIX
from .patches.reports import RankReport
from .sampling import logprob_fields, read_step, sampling_params
from .scheduler import SchedulerMain
from .server_args import build_server_args

LIVENESS_INTERVAL = 0.5
PENALTIES = Penalties.to_str()
FEATURES = {
    "generate": {
        Feature.GENERATE,
        Feature.MIN_P,
        Feature.REPETITION_WINDOW,
        Feature.LOGIT_BIAS,
        Feature.MIN_TOKENS,
        Feature.BANNED_SEQUENCES,
        Feature.PROMPT_LOGPROBS,
    },
    "embed": {Feature.EMBED, Feature.EMBED_TOKENS},
    "rerank": {Feature.RERANK},
    "classify_tokens": {Feature.CLASSIFY_TOKENS},
}


async def start(config: ModelConfig) -> Engine:
    config = replace(config, scratch_dir=config.scratch_dir or tempfile.mkdtemp())
    main = SchedulerMain(config)
    engine = SGLangEngine(config, launch(build_server_args(config), main), main)
    if engine.info.features & {Feature.GENERATE, Feature.BOOTSTRAP} == {Feature.GENERATE}:
        # SGLang reads an adapter at its first use. One that does not fit must fail the load. Half
        # of a split cannot try it alone.
        for adapter in config.adapters:
            trial = GenerateRequest(
                token_ids=[0], sampling=Sampling(max_tokens=1), adapter=adapter.name
            )
            async for _ in engine.generate(trial):
                pass
    return engine


class SGLangEngine(Engine):
    def __init__(self, config: ModelConfig, engine: Any, main: SchedulerMain) -> None:
        self._config = config
        self.info = _describe(config, engine.tokenizer_manager, main.reports.read_ranks())
        self._engine = engine
        self._rules = config.generation_rules if config.generation_rules.in_force else None
        self._manager = engine.tokenizer_manager
        if self._manager.mm_processor is not None:
            Tokenizer.for_model(config).align(self._manager.processor)
        self._reports = main.reports
        self._events = None
        if Feature.CACHE_EVENTS in self.info.features and (endpoint := endpoint_for(config)):
            num_ranks = get_parallel().num_dp_ranks
            self._events = CacheEventReader(endpoint, num_ranks, config.default_adapter)
        # SGLang aborts by prefix, so all ids have one length.
        self._ids = (f"{number:016x}" for number in itertools.count())

        loop = self._manager.event_loop = asyncio.get_running_loop()
        self._death: asyncio.Future[str] = loop.create_future()
        loop.add_signal_handler(signal.SIGQUIT, self._die, "SGLang's scheduler stopped")
        self._tasks = [loop.create_task(self._receive()), loop.create_task(self._watch_children())]

    async def generate(self, request: GenerateRequest) -> AsyncGenerator[Step, None]:
        self._check(Feature.GENERATE)
        with self._translating_errors():
            chunks = self._manager.generate_request(await self._build_input(request))
            is_first = True
            async with aclosing(chunks):  # Closing it early aborts the request.
                async for chunk in chunks:
                    finish = chunk["meta_info"]["finish_reason"]
                    if finish and finish["type"] == "abort":
                        # Such a chunk may carry a token that was never sampled for this prompt.
                        raise from_status(finish.get("status_code"), finish.get("message"))
                    if finish and finish.get("matched") == "NaN happened":
                        raise EngineError("the model's logits were NaN; try a wider dtype")
                    yield read_step(chunk, request.sampling, is_first)
                    is_first = False

    async def pool(self, request: PoolRequest) -> Tensor:
        self._check(request.output)
        prefix = PER_TOKEN_PREFIX if request.output is Feature.EMBED_TOKENS else ""
        pool_input = PoolInput(
            rid=prefix + next(self._ids), input_ids=request.token_ids, encoding_format="tensor"
        )
        pool_input.segment_ids = request.segment_ids
        with self._translating_errors():
            (reply,) = [reply async for reply in self._manager.generate_request(pool_input)]
            result = reply["embedding"].float()
        return from_torch(result.reshape(-1) if request.output is Feature.RERANK else result)

    def usage(self) -> Usage | None:
        if not (ranks := self._manager.load_snapshot_reader.read_all()):
            return None
        page_size = get_schedule().page_size
        return Usage(
            sum(rank.num_running_reqs for rank in ranks),
            sum(rank.max_total_num_tokens for rank in ranks) // page_size,
            page_size,
            sum(rank.token_usage for rank in ranks) / len(ranks),
        )

    def take_cache_events(self) -> list[CacheEvent]:
        return self._events.take() if self._events else []

    async def wait_dead(self) -> str:
        return await asyncio.shield(self._death)

    async def close(self) -> None:
        self._die("the engine was closed")
        for task in self._tasks:
            task.cancel()
        self._engine.shutdown()

    async def _build_input(self, request: GenerateRequest) -> GenerateReqInput:
        params = sampling_params(request.sampling, request.grammar)
        if self._rules:
            params.setdefault("custom_params", {})[RULES_KEY] = encode_rules(self._rules, request)
        token_ids = request.token_ids
        prompt: dict[str, Any] = {"input_ids": token_ids}
        if request.embeddings is not None:
            # Unlike `input_embeds`, these travel as a tensor, share a batch with other prompts and
            # leave the prefix cache on.
            token_ids = [0] * request.embeddings.shape[0]
            rows = PositionalEmbeds(to_torch(request.embeddings), list(range(len(token_ids))))
            prompt = {"input_ids": token_ids, "positional_embed_overrides": rows}
        elif request.media:
            await asyncio.to_thread(check_audio, self._config, request.media)
            prompt = {"text": request.text} | await asyncio.to_thread(
                media_fields, request.media, self._manager.mm_processor
            )
        return GenerateReqInput(
            rid=next(self._ids),
            stream=True,
            sampling_params=params,
            custom_logit_processor=PENALTIES if "custom_params" in params else None,
            lora_path=request.adapter,
            **logprob_fields(request.sampling, len(token_ids)),
            **prompt,
            **self._bootstrap_fields(request),
        )

    def _bootstrap_fields(self, request: GenerateRequest) -> dict[str, Any]:
        if isinstance(at := request.disaggregation, Bootstrap):
            if request.sampling.prompt_logprobs is not None:
                raise Unsupported("SGLang's decode gets no prompt logprobs; ask an unsplit worker")
            return {"bootstrap_host": at.host, "bootstrap_port": at.port, "bootstrap_room": at.room}
        if Feature.BOOTSTRAP in self.info.features:
            raise InvalidRequest(
                f"this worker is only the {get_disagg().disaggregation_mode} half of a split; call "
                "it through a router that sends bootstrap_host and bootstrap_room over HTTP"
            )
        return {}

    def _check(self, feature: Feature) -> None:
        # The wrong kind of request kills the scheduler.
        if feature not in self.info.features:
            raise Unsupported(f"this model does not support {feature}")
        if self._death.done():
            raise EngineDead(self._death.result())

    @contextmanager
    def _translating_errors(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if self._death.done():
                raise EngineDead(self._death.result()) from None
            if isinstance(error, EnginebayError):
                raise
            if isinstance(error, HTTPException):
                raise from_status(error.status_code, error.detail) from error
            status = 400 if isinstance(error, ValueError) else 500
            raise from_status(status, str(error) or type(error).__name__) from error

    async def _receive(self) -> None:
        try:
            await self._manager.handle_loop()
        except Exception as error:
            self._die(f"SGLang's output loop failed: {error!r}")
            raise

    async def _watch_children(self) -> None:
        """SGLang's own watchdog misses a clean exit, and the ranks under data parallelism."""
        pids = self._engine.get_all_child_pids()
        while all(map(_is_running, pids)):
            await asyncio.sleep(LIVENESS_INTERVAL)
        self._die("SGLang's scheduler process is gone")

    def _die(self, cause: str) -> None:
        if self._death.done():
            return
        failure = self._reports.read_failure()
        self._death.set_result(f"SGLang's scheduler failed: {failure}" if failure else cause)
        # Open requests would wait for ever. End each as the scheduler ends one that it aborts.
        abort = {"type": "abort", "status_code": 500, "message": cause}
        for state in self._manager.rid_to_state.values():
            state.out_list = [{"meta_info": {"finish_reason": abort}}]
            state.finished = True
            state.event.set()


def _describe(config: ModelConfig, manager: Any, ranks: list[RankReport]) -> EngineInfo:
    generates = config.checkpoint.task == "generate"
    features = FEATURES[config.checkpoint.task].copy()
    if generates:
        features |= media_features(manager)
        if any(rank.has_grammars for rank in ranks):
            features.add(Feature.GRAMMAR)
        if config.settings.enable_prompt_embeds and ranks[0].has_embedding_layer:
            features.add(Feature.INPUT_EMBEDDINGS)
        if get_spec().speculative_algorithm:
            features.remove(Feature.MIN_P)
        if endpoint_for(config) and not get_memory().disable_radix_cache:
            features.add(Feature.CACHE_EVENTS)
        if get_disagg().disaggregation_mode != "null":
            features.add(Feature.BOOTSTRAP)
    return EngineInfo(
        version=installed_version("sglang") or "unknown",
        features=frozenset(features),
        context_length=manager.max_req_input_len + (1 if generates else 0),
        vocab_size=manager.model_config.vocab_size,
        hidden_size=manager.model_config.hidden_size,
        device=get_device().device,
        dtype=dtype_name(manager.model_config.dtype),
        memory={
            "weights": sum(rank.weight_bytes for rank in ranks),
            "kv_cache": sum(rank.kv_cache_bytes for rank in ranks),
        },
    )


def _is_running(pid: int) -> bool:
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
