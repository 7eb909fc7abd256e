# pyright: reportMissingImports=false
"""Implements `Engine` on vLLM's `AsyncLLM`."""

import asyncio
import itertools
import logging
import tempfile
from collections.abc import AsyncGenerator, Collection, Iterator, Mapping
from contextlib import aclosing, contextmanager
from typing import Any

from msgspec.structs import replace
from vllm.exceptions import GracefulHTTPError, VLLMClientError
from vllm.inputs import tokens_input
from vllm.lora.request import LoRARequest
from vllm.outputs import RequestOutput
from vllm.sampling_params import SamplingParams
from vllm.usage.usage_lib import UsageContext
from vllm.v1.engine.async_llm import AsyncLLM
from vllm.v1.engine.exceptions import EngineDeadError, EngineGenerateError
from vllm.version import __version__ as VLLM_VERSION

from ...common.config.schema import ModelConfig
from ...common.engine import (
    Engine,
    EngineInfo,
    Feature,
    GenerateRequest,
    PoolRequest,
    PromptInfo,
    Step,
)
from ...common.engine.context import clamp_max_tokens
from ...common.engine.reports import CacheEvent, Usage
from ...common.engine.tensor import Tensor
from ...common.errors import (
    EngineDead,
    EngineError,
    InvalidRequest,
    LoadError,
    Overloaded,
)
from ..shared.audio import check_audio
from ..shared.cache_events import CacheEventReader, endpoint_for
from ..shared.generation_rules import encode_rules, with_suppressed
from ..shared.grammar import GrammarChecker, dead_end
from ..shared.logprobs import read_logprobs
from ..shared.staged_lora import stage_loras
from ..shared.tensors import dtype_name, from_torch
from .arguments import build_args, read_user_args
from .dense import load_dense_layers
from .environment import needs_rules_processor, prepare_environment
from .kv_transfer import KvConnector, sign
from .logs import FailureLog
from .pooling import finish_embedding, pooling_params, pooling_tasks
from .prompts import input_features, render
from .sampling import check_limits, sampling_params
from .scoring import read_prompt_logprobs
from .usage import UsageMeter

log = logging.getLogger(__name__)

GENERATION_FEATURES = {
    *(Feature.GENERATE, Feature.MIN_P, Feature.LOGIT_BIAS, Feature.MIN_TOKENS),
    *(Feature.BANNED_SEQUENCES, Feature.PROMPT_LOGPROBS, Feature.GRAMMAR),
}
STATS_INTERVAL = 10.0


async def start(config: ModelConfig) -> Engine:
    user_args = read_user_args(config)
    if endpoint := endpoint_for(config):
        user_args["kv_events_config"] = {
            "enable_kv_cache_events": True,
            "publisher": "zmq",
            "endpoint": endpoint,
        }
    adapters = stage_loras(config)
    prepare_environment(config)
    failures = FailureLog(config.scratch_dir or tempfile.mkdtemp(), user_args.get("log_level"))
    loras = {
        name: LoRARequest(name, number, adapter.path)
        for number, (name, adapter) in enumerate(adapters.items(), start=1)
    }
    meter = UsageMeter()
    try:
        # The context picks the batch sizes: those of vLLM's own server, not its far smaller ones.
        llm = AsyncLLM.from_engine_args(
            build_args(config, user_args, adapters),
            usage_context=UsageContext.OPENAI_API_SERVER,
            stat_loggers=[meter.add_rank] if config.reporting.usage else None,
        )
        for lora in loras.values():
            await llm.add_lora(lora)  # One that does not fit the model fails here, not mid-batch.
        return VllmEngine(llm, config, await llm.get_supported_tasks(), loras, failures, meter)
    except (LoadError, ImportError):
        raise
    except Exception as error:
        cause = failures.cause() or f"{type(error).__name__}: {error}"
        raise LoadError(f"vLLM {VLLM_VERSION} could not load the model: {cause}") from error


class VllmEngine(Engine):
    def __init__(
        self,
        llm: AsyncLLM,
        config: ModelConfig,
        tasks: Collection[str],
        loras: Mapping[str, LoRARequest],
        failures: FailureLog,
        meter: UsageMeter,
    ) -> None:
        self._llm = llm
        self._loras = loras
        self._rules = config.generation_rules
        self._has_rules_processor = needs_rules_processor(config)
        self._failures = failures
        self._meter = meter
        self._config = config
        self._pooling = config.checkpoint.pooling
        self._dense = load_dense_layers(config.checkpoint)
        self._pooling_tasks = pooling_tasks(config.checkpoint, tasks)
        self._request_ids = map(str, itertools.count())
        model = llm.model_config
        features = set(self._pooling_tasks)
        if "generate" in tasks:
            features = GENERATION_FEATURES | input_features(llm)
            self._grammars = GrammarChecker(llm.get_tokenizer())
        if not features:
            raise LoadError(
                f"vLLM offers only {', '.join(tasks)} for this model, not "
                f"{config.checkpoint.task}; use the transformers engine"
            )
        cache_config = llm.vllm_config.cache_config
        self._events = self._connector = None
        if (endpoint := endpoint_for(config)) and cache_config.enable_prefix_caching:
            num_ranks = llm.vllm_config.parallel_config.data_parallel_size
            self._events = CacheEventReader(endpoint, num_ranks, config.default_adapter)
            features.add(Feature.CACHE_EVENTS)
        if transfer := llm.vllm_config.kv_transfer_config:
            self._connector = KvConnector(transfer)
            features.add(Feature.KV_TRANSFER)
        kv_cache_bytes = cache_config.kv_cache_memory_bytes
        self.info = EngineInfo(
            version=VLLM_VERSION,
            features=frozenset(features),
            context_length=model.max_model_len,
            vocab_size=model.get_vocab_size(),
            hidden_size=model.get_hidden_size(),
            device=llm.vllm_config.device_config.device_type,
            dtype=dtype_name(model.dtype),
            memory={"kv_cache": kv_cache_bytes} if kv_cache_bytes and "generate" in tasks else {},
        )
        self._stats = asyncio.create_task(self._log_stats()) if llm.log_stats else None

    async def generate(self, request: GenerateRequest) -> AsyncGenerator[Step, None]:
        if not self._has_rules_processor:
            sampling = with_suppressed(request.sampling, self._rules, self.info.vocab_size)
            request = replace(request, sampling=sampling)
        check_limits(request, self._llm.model_config.max_logprobs)
        if request.media:
            await asyncio.to_thread(check_audio, self._config, request.media)
        num_top = request.sampling.logprobs
        token_ids: list[int] = []
        with self._translated_errors():
            output, outputs = await self._begin(request)
            async with aclosing(outputs):
                prompt = None if _has_failed(output) else await self._prompt_info(request, output)
                while not _has_failed(output):
                    step = _read_step(output, prompt, num_top)
                    token_ids += step.token_ids
                    if output.finished:
                        step = replace(
                            step, kv_transfer_params=sign(output.kv_transfer_params, request)
                        )
                        yield await self._grammars.finish(request, token_ids, step)
                        return
                    yield step
                    output, prompt = await anext(outputs), None
        # vLLM gives no reason. With a grammar, it did not compile or had no token left to allow.
        if request.grammar is not None:
            await self._grammars.validate(request.grammar)
            raise dead_end(len(token_ids))
        raise EngineError("vLLM gave up on the request; its log has the cause")

    async def pool(self, request: PoolRequest) -> Tensor:
        if (task := self._pooling_tasks.get(request.output)) is None:
            return await super().pool(request)
        lora = self._loras.get(self._config.default_adapter or "")
        with self._translated_errors():
            params = pooling_params(request, task)
            prompt, request_id = tokens_input(request.token_ids), next(self._request_ids)
            outputs = self._llm.encode(prompt, params, request_id, lora_request=lora)
            (output,) = [out async for out in outputs]
        if output.error is not None:
            raise EngineError(f"vLLM gave up on the request: {output.error.message}")
        data = output.outputs.data.float()
        if request.output == Feature.EMBED:
            data = finish_embedding(data, self._pooling, self._dense)
        return from_torch(data)

    def usage(self) -> Usage | None:
        return self._meter.read(self._llm.vllm_config.cache_config)

    def take_cache_events(self) -> list[CacheEvent]:
        return self._events.take() if self._events else []

    async def wait_dead(self) -> str:
        # This task takes the engine's outputs, and ends as soon as its process does.
        await asyncio.wait([self._llm.output_handler])
        return self._death()

    async def close(self) -> None:
        if self._stats is not None:
            self._stats.cancel()
        self._llm.shutdown()

    async def _begin(
        self, request: GenerateRequest, *, resend: bool = False
    ) -> tuple[RequestOutput, AsyncGenerator[RequestOutput, None]]:
        """Submit the request. Returns its first output and a generator of the later ones."""
        prompt, length = await render(self._llm, request, resend=resend)
        max_tokens = clamp_max_tokens(request.sampling.max_tokens, length, self.info.context_length)
        rules = encode_rules(self._rules, request) if self._has_rules_processor else None
        transfer = self._connector and self._connector.params_for(request)
        stop_token_ids = self._grammars.stop_token_ids(request)
        params = sampling_params(request, max_tokens, stop_token_ids, rules, transfer)
        outputs = self._submit(prompt, params, request.adapter)
        first = await anext(outputs)
        if _has_failed(first) and request.media and not resend:
            # vLLM's two processes each cache media. A request that ends between them leaves the
            # first believing that the second has its items, and the next one for them fails.
            await outputs.aclose()
            return await self._begin(replace(request, disaggregation=None), resend=True)
        return first, outputs

    def _submit(
        self, prompt: Any, params: SamplingParams, adapter: str | None
    ) -> AsyncGenerator[RequestOutput, None]:
        """vLLM aborts the request when this generator is closed or cancelled."""
        lora = None if adapter is None else self._loras[adapter]
        return self._llm.generate(prompt, params, next(self._request_ids), lora_request=lora)

    async def _prompt_info(self, request: GenerateRequest, first: RequestOutput) -> PromptInfo:
        async def run_once(token_ids: list[int], params: SamplingParams) -> RequestOutput:
            outputs = self._submit(tokens_input(token_ids), params, request.adapter)
            (last,) = [output async for output in outputs]
            return last

        logprobs = None
        if (num_top := request.sampling.prompt_logprobs) is not None:
            start = request.sampling.prompt_logprobs_start
            logprobs = await read_prompt_logprobs(first, start, num_top, run_once)
        return PromptInfo(len(first.prompt_token_ids), first.num_cached_tokens or 0, logprobs)

    @contextmanager
    def _translated_errors(self) -> Iterator[None]:
        try:
            yield
        except VLLMClientError as error:
            raise InvalidRequest(str(error)) from error
        except GracefulHTTPError as error:
            raise Overloaded(str(error)) from error
        except (EngineDeadError, EngineGenerateError) as error:
            if self._llm.errored:
                raise EngineDead(self._death()) from error
            raise EngineError(f"vLLM failed on the request: {error.__cause__!r}") from error

    def _death(self) -> str:
        cause = self._failures.cause() or "its process was killed, perhaps for lack of memory"
        return f"vLLM stopped: {cause}"

    async def _log_stats(self) -> None:
        while True:
            await asyncio.sleep(STATS_INTERVAL)
            await self._llm.do_log_stats()


def _has_failed(output: RequestOutput) -> bool:
    return output.finished and output.outputs[0].finish_reason not in ("stop", "length")


def _read_step(output: RequestOutput, prompt: PromptInfo | None, num_top: int | None) -> Step:
    delta = output.outputs[0]
    token_ids = list(delta.token_ids)
    logprobs = None if num_top is None else read_logprobs(token_ids, delta.logprobs or [], num_top)
    return Step(token_ids, logprobs, prompt, delta.finish_reason)
