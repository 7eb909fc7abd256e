"""The embedded engine behind the seam: it turns requests into sequences for the step thread."""

import asyncio
import hashlib
from collections import defaultdict
from collections.abc import AsyncGenerator
from contextlib import aclosing
from functools import partial
from importlib import metadata
from typing import Any

import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray

from ...common.config.schema import ModelConfig, Pooling
from ...common.engine import Engine, EngineInfo, Feature, GenerateRequest, PoolRequest, Step
from ...common.engine.context import output_limit
from ...common.engine.reports import CacheEvent, Usage
from ...common.engine.tensor import Tensor
from ...common.errors import InvalidRequest, Unsupported
from ..shared.pooling import pool_states
from .batch.media import MediaInputs
from .batch.sequence import Sequence
from .loop import pooling
from .loop.apart import on_fresh_thread
from .loop.arguments import Arguments, read_arguments
from .loop.assembly import LoadedModel, build_stepper
from .loop.thread import StepThread
from .runtimes import load_generative, load_pooler
from .sample.decoder_rules import DecoderRules
from .sample.grammar import MatcherFactory
from .schedule.journal import Journal

MAX_PREPARING = 8
GENERATION_FEATURES = frozenset(
    {
        *(Feature.GENERATE, Feature.GRAMMAR, Feature.MIN_TOKENS, Feature.BANNED_SEQUENCES),
        *(Feature.MIN_P, Feature.TYPICAL_P, Feature.REPETITION_WINDOW, Feature.LOGIT_BIAS),
    }
)
DECODER_ONLY_FEATURES = frozenset(
    {Feature.PROMPT_LOGPROBS, Feature.INPUT_EMBEDDINGS, Feature.EMBED, Feature.EMBED_TOKENS}
)


async def start(config: ModelConfig) -> Engine:
    arguments = read_arguments(config)
    if config.checkpoint.task == "generate":
        model = await on_fresh_thread(load_generative, config, arguments)
        return EmbeddedEngine(config, arguments, model)
    if config.checkpoint.task == "encode_images":
        from .hf.media import engine as vision_encoder

        return await vision_encoder.start(config)
    return await pooling.start(config, partial(load_pooler, config, arguments))


class EmbeddedEngine(Engine):
    def __init__(self, config: ModelConfig, arguments: Arguments, model: LoadedModel) -> None:
        self.stepper = build_stepper(config, arguments, model)
        runner, capacity = model.runner, model.capacity
        self._media, self._decoder_start = model.media, model.decoder_start
        rules = config.generation_rules
        if model.decoder_start:
            rules = replace(rules, forced_bos_token_id=model.decoder_start.forced_bos_token_id)
        self._rules = DecoderRules(rules) if rules.in_force else None
        self._pooling = config.checkpoint.pooling
        self._grammars = MatcherFactory(
            config, runner.vocab_size, begins_text=model.decoder_start is not None
        )
        self._default_adapter = config.default_adapter
        memory, features = self.stepper.scheduler.memory, _features(model)
        self._journal = Journal(config.default_adapter)
        if config.reporting.cache_events and memory.full.max_idle:
            self._journal.watch(memory)
            features |= {Feature.CACHE_EVENTS}
        self.info = EngineInfo(
            version=metadata.version("transformers"),
            features=features,
            context_length=capacity.context_length,
            max_output_tokens=capacity.max_output_tokens,
            vocab_size=runner.vocab_size,
            hidden_size=runner.hidden_size,
            runtime=runner.runtime,
            device=runner.device_name,
            dtype=runner.dtype_name,
            memory={"weights": runner.weight_bytes, "kv_cache": capacity.num_bytes},
        )
        self._preparing = asyncio.Semaphore(MAX_PREPARING)
        self._thread = StepThread(self.stepper, model.media)

    async def generate(self, request: GenerateRequest) -> AsyncGenerator[Step, None]:
        if request.grammar is not None or request.media or request.embeddings is not None:
            async with self._preparing:
                sequence = await on_fresh_thread(self._prepare, request)
        else:
            sequence = self._prepare(request)
        async with aclosing(self._thread.stream(sequence)) as steps:
            async for step in steps:
                yield step

    async def pool(self, request: PoolRequest) -> Tensor:
        if request.output not in self.info.features & {Feature.EMBED, Feature.EMBED_TOKENS}:
            return await super().pool(request)
        if not 0 < len(request.token_ids) <= self.info.context_length:
            raise InvalidRequest(f"the input must have 1 to {self.info.context_length} tokens")
        parts: list[NDArray[Any]] = []
        sequence = Sequence(
            list(request.token_ids), adapter=self._default_adapter, hidden_states=parts
        )
        async with aclosing(self._thread.stream(sequence)) as steps:
            async for _ in steps:
                pass
        states = np.concatenate(parts)
        return Tensor.from_numpy(
            _pool(states, self._pooling) if request.output == Feature.EMBED else states
        )

    def usage(self) -> Usage:
        """It only reads lengths, which is safe beside the step thread."""
        scheduler = self.stepper.scheduler
        pool, size = scheduler.memory.full, scheduler.memory.block_size
        share = 1 - pool.num_available / pool.num_blocks
        return Usage(len(scheduler.running), pool.num_blocks, size, share)

    def take_cache_events(self) -> list[CacheEvent]:
        return self._journal.take()

    async def wait_dead(self) -> str:
        return await asyncio.shield(self._thread.death)

    async def close(self) -> None:
        await self._thread.stop()

    def _prepare(self, request: GenerateRequest) -> Sequence:
        if request.adapter is not None and request.adapter not in self.stepper.runner.adapter_names:
            raise InvalidRequest(f"the model has no adapter named {request.adapter!r}")
        if request.embeddings is not None:
            sequence = self._from_embeddings(request.embeddings)
        elif request.media:
            sequence = self._from_media(request)
        else:
            sequence = Sequence(list(request.token_ids))
        if not sequence.token_ids:
            raise InvalidRequest("the prompt is empty; give at least one token")
        length = sequence.num_prompt_tokens
        if start := self._decoder_start:
            sequence = Sequence([*sequence.token_ids, start.token_id], num_encoder_tokens=length)
        sequence.sampling, sequence.adapter = request.sampling, request.adapter
        sequence.group, sequence.decoder_rules = request.group, self._rules
        sequence.max_tokens = output_limit(request.sampling.max_tokens, length, self.info)
        if request.grammar is not None:
            stop_token_ids = request.sampling.stop_token_ids
            sequence.grammar = self._grammars.compile(request.grammar, stop_token_ids)
        return sequence

    def _from_embeddings(self, given: Tensor) -> Sequence:
        if given.shape[1:] != (self.info.hidden_size,) or not given.shape[0]:
            raise InvalidRequest(
                f"input embeddings must have the shape [tokens, {self.info.hidden_size}], "
                f"not {list(given.shape)}"
            )
        rows = given.to_numpy().astype(np.float32)
        largest = np.finfo(np.float16 if self.info.dtype == "float16" else np.float32).max
        if not np.abs(rows).max() <= largest:
            raise InvalidRequest(f"input embeddings must be finite in {self.info.dtype}")
        size = self.stepper.scheduler.memory.block_size
        salts = {
            start // size: hashlib.sha256(rows[start : start + size].data).digest()
            for start in range(0, len(rows), size)
        }
        return Sequence([0] * len(rows), embeddings=rows, salts=salts)

    def _from_media(self, request: GenerateRequest) -> Sequence:
        if (processor := self._media) is None:
            raise Unsupported(f"this model does not support {request.media[0].modality} input")
        is_paged = self.stepper.runner.is_paged
        token_ids, media = processor.process(
            request.text or "", request.media, is_paged=is_paged, adapter=request.adapter
        )
        scheduler, sampling = self.stepper.scheduler, request.sampling
        max_rows = scheduler.limits.max_logit_rows
        is_scored_at_once = (
            sampling.prompt_logprobs is not None and not scheduler.limits.splits_media
        )
        if is_scored_at_once and len(token_ids) - sampling.prompt_logprobs_start > max_rows:
            raise Unsupported(f"with media, this model scores at most {max_rows} prompt tokens")
        salts = _media_salts(token_ids, media, scheduler.memory.block_size)
        return Sequence(token_ids, media=media, salts=salts)


def _features(model: LoadedModel) -> frozenset[Feature]:
    if model.decoder_start:
        return GENERATION_FEATURES
    features = GENERATION_FEATURES | DECODER_ONLY_FEATURES
    features |= model.media.features if model.media else frozenset()
    return features if model.runner.takes_embeddings else features - {Feature.INPUT_EMBEDDINGS}


def _media_salts(token_ids: list[int], media: MediaInputs, block_size: int) -> dict[int, bytes]:
    """A block's keys depend on the items that begin in it, and on all of a span that does."""
    marks = [(item.positions[0], item.key) for item in media.items if item.positions]
    for span in media.spans:
        inside = [key for start, key in marks if start in span]
        marks.append((span.start, repr((token_ids[span.start : span.stop], inside)).encode()))
    salts: dict[int, bytes] = defaultdict(bytes)
    for start, mark in marks:
        salts[start // block_size] += hashlib.sha256(mark).digest()
    return salts


def _pool(states: NDArray[Any], pooling: Pooling) -> NDArray[Any]:
    if not pooling.is_plain:
        raise Unsupported("this model's own pooling needs the option task:embed")
    return pool_states(states, pooling)
