# pyright: reportMissingImports=false
"""Implements `Engine` on TensorRT-LLM's `LLM`."""

import asyncio
import uuid
from collections.abc import AsyncGenerator, Mapping
from typing import Any

import tensorrt_llm
from msgspec.structs import replace
from PIL import Image
from tensorrt_llm.executor import LoRARequest
from tensorrt_llm.llmapi import LLM, RequestError

from ...common.config.schema import ModelConfig
from ...common.engine import Engine, EngineInfo, Feature, GenerateRequest, Step
from ...common.engine.context import clamp_max_tokens
from ...common.engine.disaggregation import Phase
from ...common.errors import (
    EnginebayError,
    EngineDead,
    EngineError,
    InvalidRequest,
    LoadError,
    Unsupported,
)
from ...common.text.tokenizer import Tokenizer
from ..shared.generation_rules import with_suppressed
from ..shared.grammar import GrammarChecker, dead_end
from ..shared.staged_lora import stage_loras
from .arguments import FULL_SAMPLER, build_args, read_user_args
from .outputs import read_step
from .sampling import check_limits, disaggregated_params, sampling_params

FEATURES = {
    *(Feature.GENERATE, Feature.LOGIT_BIAS, Feature.PROMPT_LOGPROBS),
    *(Feature.GRAMMAR, Feature.DISAGGREGATION),
}
FULL_SAMPLER_FEATURES = {Feature.MIN_P, Feature.MIN_TOKENS, Feature.BANNED_SEQUENCES}


def load(config: ModelConfig) -> Engine:
    user_args = read_user_args(config)
    adapters = stage_loras(config)
    try:
        args = build_args(config, user_args, adapters)
        llm = LLM(**args)
    except (LoadError, ImportError):
        raise
    except Exception as error:
        cause = error.__cause__ or error  # A worker's error comes as "worker returned error".
        raise LoadError(
            f"TensorRT-LLM {tensorrt_llm.__version__} could not load the model: "
            f"{type(cause).__name__}: {cause}"
        ) from error
    loras = {
        name: LoRARequest(name, number, adapter.path)
        for number, (name, adapter) in enumerate(adapters.items(), start=1)
    }
    return TrtllmEngine(llm, args, config, loras)


class TrtllmEngine(Engine):
    def __init__(
        self,
        llm: LLM,
        args: Mapping[str, Any],
        config: ModelConfig,
        loras: Mapping[str, LoRARequest],
    ) -> None:
        self._llm = llm
        self._executor = llm._executor  # Its health has no public form.
        self._loras = loras
        self._rules = config.generation_rules
        self._grammars = GrammarChecker(llm.tokenizer.tokenizer)
        self._processor_kwargs = config.settings.mm_processor_kwargs or {}
        self._is_full_sampler = args.get("sampler_type") == FULL_SAMPLER
        self._can_transfer = bool(args.get("cache_transceiver_config"))
        self._death: asyncio.Future[str] = asyncio.get_running_loop().create_future()
        # A worker's future ends only when the worker does. An in-process executor has none.
        for worker in getattr(self._executor, "mpi_futures", ()):
            asyncio.wrap_future(worker).add_done_callback(self._on_worker_exit)

        text_config = config.checkpoint.text_config
        features = FEATURES | (FULL_SAMPLER_FEATURES if self._is_full_sampler else set())
        if "vision_config" in config.checkpoint.hf_config:
            features.add(Feature.IMAGE)
            Tokenizer.for_model(config).align(getattr(llm.input_processor, "processor", None))
        checkpoint_dtype = text_config.get("dtype") or text_config.get("torch_dtype") or "auto"
        self.info = EngineInfo(
            version=tensorrt_llm.__version__,
            features=frozenset(features),
            context_length=args["max_seq_len"],
            vocab_size=text_config.get("vocab_size") or len(llm.tokenizer.tokenizer),
            hidden_size=text_config.get("hidden_size", 0),
            device="cuda",
            dtype=args.get("dtype", checkpoint_dtype),
        )

    async def generate(self, request: GenerateRequest) -> AsyncGenerator[Step, None]:
        sampling = with_suppressed(request.sampling, self._rules, self.info.vocab_size)
        request = replace(request, sampling=sampling)
        check_limits(sampling, self.info.vocab_size, is_full_sampler=self._is_full_sampler)
        if request.media and sampling.prompt_logprobs is not None:
            raise Unsupported("TensorRT-LLM cannot give prompt logprobs for a prompt with images")
        if request.grammar is not None:
            await self._grammars.validate(request.grammar)  # It would compile mid-batch.
        stop_token_ids = self._grammars.stop_token_ids(request)
        result, num_sent = None, 0
        try:
            result = self._submit(request, stop_token_ids)
            # Only now is the length known with images. The engine clamps max_tokens to it.
            clamp_max_tokens(None, len(result.prompt_token_ids), self.info.context_length)
            async for _ in result:
                step = read_step(result, num_sent, sampling, stop_token_ids)
                num_sent += len(step.token_ids)
                if result.finished:
                    step = await self._grammars.finish(request, result.outputs[0].token_ids, step)
                yield step
        except EnginebayError:
            raise
        except Exception as error:
            raise self._translate(error, num_sent, is_submitted=result is not None) from error
        finally:
            # Leaving the loop does not stop the request.
            if result is not None and not result.finished and not self._death.done():
                result.abort()

    async def wait_dead(self) -> str:
        return await asyncio.shield(self._death)

    async def close(self) -> None:
        self._llm.shutdown()

    def _submit(self, request: GenerateRequest, stop_token_ids: list[int]) -> Any:
        """This must run on the loop's thread, or the result gets a queue that blocks."""
        if self._death.done():
            raise EngineDead(self._death.result())
        sampling, part = request.sampling, request.disaggregation
        length = len(request.token_ids)
        max_tokens = clamp_max_tokens(sampling.max_tokens, length, self.info.context_length)
        handoff = None
        if isinstance(part, Phase):
            handoff = disaggregated_params(part, can_transfer=self._can_transfer)
        return self._llm.generate_async(
            self._inputs(request),
            sampling_params(request, max_tokens, stop_token_ids, self.info.vocab_size),
            lora_request=None if request.adapter is None else self._loras[request.adapter],
            streaming=True,
            disaggregated_params=handoff,
            # Positions that come from the prefix cache have no logits.
            cache_salt=None if sampling.prompt_logprobs is None else uuid.uuid4().hex,
        )

    def _inputs(self, request: GenerateRequest) -> dict[str, Any]:
        if not request.media:
            return {"prompt_token_ids": request.token_ids}
        return {
            "prompt": request.text,  # Its processors take text, and would decode the ids again.
            "multi_modal_data": {
                "image": [Image.fromarray(media.data.to_numpy()) for media in request.media]
            },
            "mm_processor_kwargs": self._processor_kwargs,
        }

    def _translate(self, error: Exception, num_sent: int, *, is_submitted: bool) -> EnginebayError:
        # A background error surfaces in whichever request comes next, and shuts the engine down.
        if self._executor.is_shutdown():
            self._die(error)
        if self._death.done():
            return EngineDead(self._death.result())
        if isinstance(error, RequestError) and "LLGuidance matcher error" in str(error):
            return dead_end(num_sent)
        if not is_submitted:
            return InvalidRequest(f"TensorRT-LLM refused the request: {error}")
        return EngineError(f"TensorRT-LLM failed on the request: {type(error).__name__}: {error}")

    def _on_worker_exit(self, worker: asyncio.Future[Any]) -> None:
        self._die((not worker.cancelled() and worker.exception()) or "a worker exited")

    def _die(self, cause: object) -> None:
        if not self._death.done():
            self._death.set_result(f"TensorRT-LLM stopped: {cause}")
