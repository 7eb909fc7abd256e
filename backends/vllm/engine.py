# pyright: reportMissingImports=false
"""The seam, on vLLM's `AsyncLLM`."""

import asyncio
import itertools
import logging
import tempfile
from collections.abc import AsyncGenerator, Collection, Iterator, Mapping
from contextlib import aclosing, contextmanager
from typing import Any

import vllm
from vllm.exceptions import GracefulHTTPError, VLLMClientError
from vllm.inputs import tokens_input
from vllm.lora.request import LoRARequest
from vllm.outputs import RequestOutput
from vllm.sampling_params import SamplingParams
from vllm.usage.usage_lib import UsageContext
from vllm.v1.engine.async_llm import AsyncLLM
from vllm.v1.engine.exceptions import EngineDeadError, EngineGenerateError

from ...common.config.schema import ALL_ADAPTERS, ModelConfig
from ...common.context import clamp_max_tokens
from ...common.engine import (
    Engine,
    EngineInfo,
    Feature,
    GenerateRequest,
    PoolRequest,
    PromptInfo,
    Step,
)
from ...common.errors import (
    EngineDead,
    EngineError,
    InvalidRequest,
    LoadError,
    Overloaded,
)
from ...common.tensor import Tensor
from ..logprobs import read_logprobs
from ..lora import stage_adapters
from ..tensors import from_torch
from .arguments import build_args, read_user_args
from .environment import prepare_environment
from .grammar import GrammarChecker
from .logs import FailureLog
from .pooling import pooling_params, pooling_tasks, read_pooled
from .prompts import input_features, render
from .sampling import check_limits, sampling_params
from .scoring import read_prompt_logprobs

log = logging.getLogger(__name__)

GENERATION_FEATURES = {
    *(Feature.GENERATE, Feature.MIN_P, Feature.LOGIT_BIAS, Feature.MIN_TOKENS),
    *(Feature.BANNED_SEQUENCES, Feature.PROMPT_LOGPROBS, Feature.GRAMMAR),
}
STATS_INTERVAL = 10.0


async def start(config: ModelConfig) -> Engine:
    user_args = read_user_args(config)
    adapters = stage_adapters(config)
    prepare_environment(config)
    failures = FailureLog(config.scratch_dir or tempfile.mkdtemp(), user_args.get("log_level"))
    loras = {
        name: LoRARequest(name, number, adapter.path)
        for number, (name, adapter) in enumerate(adapters.items(), start=1)
    }
    try:
        # The context picks the batch sizes: those of vLLM's own server, not its far smaller ones.
        llm = AsyncLLM.from_engine_args(
            build_args(config, user_args, adapters), usage_context=UsageContext.OPENAI_API_SERVER
        )
        for lora in loras.values():
            await llm.add_lora(lora)  # One that does not fit the model fails here, not mid-batch.
        return VllmEngine(llm, config, await llm.get_supported_tasks(), loras, failures)
    except (LoadError, ImportError):
        raise
    except Exception as error:
        cause = failures.cause() or f"{type(error).__name__}: {error}"
        raise LoadError(f"vLLM {vllm.__version__} could not load the model: {cause}") from error


class VllmEngine(Engine):
    def __init__(
        self,
        llm: AsyncLLM,
        config: ModelConfig,
        tasks: Collection[str],
        loras: Mapping[str, LoRARequest],
        failures: FailureLog,
    ) -> None:
        self._llm = llm
        self._loras = loras
        self._failures = failures
        self._pooling = config.checkpoint.pooling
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
        kv_cache_bytes = llm.vllm_config.cache_config.kv_cache_memory_bytes
        self.info = EngineInfo(
            version=vllm.__version__,
            features=frozenset(features),
            context_length=model.max_model_len,
            vocab_size=model.get_vocab_size(),
            hidden_size=model.get_hidden_size(),
            device=llm.vllm_config.device_config.device_type,
            dtype=str(model.dtype).removeprefix("torch."),
            memory={"kv_cache": kv_cache_bytes} if kv_cache_bytes and "generate" in tasks else {},
        )
        self._stats = asyncio.create_task(self._log_stats()) if llm.log_stats else None

    async def generate(self, request: GenerateRequest) -> AsyncGenerator[Step, None]:
        check_limits(request, self._llm.model_config.max_logprobs)
        lora = None if request.adapter is None else self._loras[request.adapter]
        num_top, grammar = request.sampling.logprobs, request.grammar
        token_ids: list[int] = []
        # vLLM's two processes each cache media, and a request that ends between them leaves the
        # first believing that the second has its items. The next request for them then fails.
        for resend in (False, True) if request.media else (False,):
            with self._translated_errors():
                prompt, num_tokens = await render(self._llm, request, resend=resend)
                params = self._sampling_params(request, num_tokens)
                async with aclosing(self._submit(prompt, params, lora)) as outputs:
                    async for output in outputs:
                        delta = output.outputs[0]
                        if output.finished and delta.finish_reason not in ("stop", "length"):
                            break
                        new_ids, logprobs, info = list(delta.token_ids), None, None
                        if num_top is not None:
                            logprobs = read_logprobs(new_ids, delta.logprobs or [], num_top)
                        if not token_ids:
                            info = await self._prompt_info(request, output, lora)
                        token_ids += new_ids
                        step = Step(new_ids, logprobs, info, delta.finish_reason)
                        if output.finished:
                            yield await self._last_step(request, step, token_ids)
                            return
                        yield step
            if token_ids:
                break
        if grammar is not None:
            await asyncio.to_thread(self._grammars.check, grammar, token_ids, is_whole=False)
        raise EngineError("vLLM gave up on the request; its log has the cause")

    async def pool(self, request: PoolRequest) -> Tensor:
        if (task := self._pooling_tasks.get(request.output)) is None:
            return await super().pool(request)
        lora = self._loras.get(ALL_ADAPTERS) or next(iter(self._loras.values()), None)
        with self._translated_errors():
            params = pooling_params(request, task, self._pooling)
            prompt, request_id = tokens_input(request.token_ids), next(self._request_ids)
            (output,) = [out async for out in self._llm.encode(prompt, params, request_id, lora)]
        if output.error is not None:
            raise EngineError(f"vLLM gave up on the request: {output.error.message}")
        return from_torch(read_pooled(output.outputs.data, request.output, self._pooling))

    async def wait_dead(self) -> str:
        # This task takes the engine's outputs, and ends as soon as its process does.
        await asyncio.wait([self._llm.output_handler])
        return self._death()

    async def close(self) -> None:
        if self._stats is not None:
            self._stats.cancel()
        self._llm.shutdown()

    def _sampling_params(self, request: GenerateRequest, num_prompt_tokens: int) -> SamplingParams:
        sampling = request.sampling
        max_tokens = clamp_max_tokens(
            sampling.max_tokens, num_prompt_tokens, self.info.context_length
        )
        end_ids = () if request.grammar is None else (self._grammars.end_token_id,)
        return sampling_params(request, max_tokens, end_ids)

    def _submit(
        self, prompt: Any, params: SamplingParams, lora: LoRARequest | None
    ) -> AsyncGenerator[RequestOutput, None]:
        """vLLM aborts the request when this generator is closed or cancelled."""
        return self._llm.generate(prompt, params, next(self._request_ids), lora_request=lora)

    async def _prompt_info(
        self, request: GenerateRequest, output: RequestOutput, lora: LoRARequest | None
    ) -> PromptInfo:
        async def run_once(token_ids: list[int], params: SamplingParams) -> RequestOutput:
            (last,) = [out async for out in self._submit(tokens_input(token_ids), params, lora)]
            return last

        logprobs = None
        if (num_top := request.sampling.prompt_logprobs) is not None:
            start = request.sampling.prompt_logprobs_start
            logprobs = await read_prompt_logprobs(output, start, num_top, run_once)
        return PromptInfo(len(output.prompt_token_ids), output.num_cached_tokens or 0, logprobs)

    async def _last_step(self, request: GenerateRequest, step: Step, token_ids: list[int]) -> Step:
        if request.grammar is None or token_ids[-1] != self._grammars.end_token_id:
            return step
        check = self._grammars.check
        await asyncio.to_thread(check, request.grammar, token_ids[:-1], is_whole=True)
        if token_ids[-1] in request.sampling.stop_token_ids:
            return step
        # To the core it is no stop token, and would be text that the grammar does not have.
        return Step(step.token_ids[:-1], step.logprobs and step.logprobs[:-1], step.prompt, "stop")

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
