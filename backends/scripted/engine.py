"""Plays a `Script`: the one in the engine arguments, or the last one in the prompt.

A prompt carries its own as `<script>{"text": "Hello", "interval": 0.02}</script>`. The model
supplies only a tokenizer, and sampling and grammars have no effect on what is played.
"""

import asyncio
import os
import re
import time
from collections.abc import AsyncGenerator
from pathlib import Path
from typing import Literal

import msgspec
from tokenizers import Tokenizer

from ...common.config.engine_args import select_engine_args
from ...common.config.options import convert
from ...common.config.schema import ModelConfig
from ...common.engine import (
    Engine,
    EngineInfo,
    Feature,
    GenerateRequest,
    PromptInfo,
    Step,
    TokenLogprob,
)
from ...common.engine.context import clamp_max_tokens
from ...common.errors import EngineError, InvalidRequest

SCRIPT_IN_PROMPT = re.compile(r"<script>(.*?)</script>", re.DOTALL)
FEATURES = frozenset(
    {
        Feature.GENERATE,
        Feature.MIN_P,
        Feature.TYPICAL_P,
        Feature.LOGIT_BIAS,
        Feature.GRAMMAR,
        Feature.INPUT_EMBEDDINGS,
    }
)


class Script(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    text: str = "This is the scripted engine."
    repeat: int = 1
    interval: float = 0.0
    """Seconds between tokens."""
    delay: float = 0.0
    """Seconds before the first token."""
    then: "Script | None" = None
    """What is played once the prompt holds the first line of this text, as the next turn does."""
    fault: Literal["error", "drop", "hang", "crash"] | None = None
    """What happens after the text, in place of the stop token."""
    load_seconds: float = 0.0
    load_fault: Literal["memory", "crash"] | None = None


class ScriptedEngine(Engine):
    def __init__(self, config: ModelConfig, script: Script) -> None:
        self._script = script
        self._tokenizer = Tokenizer.from_file(str(Path(config.tokenizer_path, "tokenizer.json")))
        self._waiters: dict[float, list[asyncio.Future[None]]] = {}
        self.info = EngineInfo(
            version="1",
            features=FEATURES,
            context_length=config.settings.max_model_len or config.checkpoint.window or 2048,
            vocab_size=self._tokenizer.get_vocab_size(),
            hidden_size=config.checkpoint.hf_config.get("hidden_size", 0),
            device="cpu",
            dtype="float32",
        )

    async def generate(self, request: GenerateRequest) -> AsyncGenerator[Step, None]:
        script, sampling = self._find_script(request.token_ids), request.sampling
        length = request.embeddings.shape[0] if request.embeddings else len(request.token_ids)
        max_tokens = clamp_max_tokens(sampling.max_tokens, length, self.info.context_length)
        once = self._tokenizer.encode(script.text, add_special_tokens=False).ids
        ending = [] if script.fault else sampling.stop_token_ids[:1]
        prompt = PromptInfo(length)
        if script.delay:
            await asyncio.sleep(script.delay)
        for count, token_id in enumerate([*once * min(script.repeat, max_tokens), *ending], 1):
            await (self._next_tick(script.interval) if script.interval else asyncio.sleep(0))
            logprobs = None
            if sampling.logprobs is not None:
                logprobs = [TokenLogprob(token_id, 0.0, ((token_id, 0.0),)[: sampling.logprobs])]
            is_stop = token_id in sampling.stop_token_ids
            reason = "stop" if is_stop else "length" if count == max_tokens else None
            yield Step([token_id], logprobs, prompt, reason)
            if reason:
                return
            prompt = None
        if script.fault:
            await _play_fault(script.fault)
        else:
            yield Step([], None, prompt, "stop")

    def _find_script(self, token_ids: list[int]) -> Script:
        prompt = self._tokenizer.decode(token_ids, False)
        found = SCRIPT_IN_PROMPT.findall(prompt)
        try:
            script = msgspec.json.decode(found[-1], type=Script) if found else self._script
        except msgspec.DecodeError as error:
            raise InvalidRequest(f"the prompt's script is not valid: {error}") from None
        while script.then and script.text.partition("\n")[0] in prompt:
            script = script.then
        return script

    def _next_tick(self, interval: float) -> asyncio.Future[None]:
        """Requests of one pace step together, as a real engine's batch does."""
        loop = asyncio.get_running_loop()
        if interval not in self._waiters:
            self._waiters[interval] = []
            loop.call_later(interval, self._tick, interval)
        waiter = loop.create_future()
        self._waiters[interval].append(waiter)
        return waiter

    def _tick(self, interval: float) -> None:
        for waiter in self._waiters.pop(interval):
            if not waiter.done():
                waiter.set_result(None)


async def _play_fault(fault: str) -> None:
    await asyncio.sleep(0)  # Lets the last step leave the process.
    if fault == "error":
        raise EngineError("the script asked for an error")
    if fault == "crash":
        os._exit(70)
    if fault == "hang":
        await asyncio.Event().wait()


async def start(config: ModelConfig) -> Engine:
    script = convert("the script", select_engine_args(config, Script.__struct_fields__), Script)
    time.sleep(script.load_seconds)  # Real engines block while they load, too.
    if script.load_fault == "memory":
        raise MemoryError("the script asked to run out of memory")
    if script.load_fault:
        await _play_fault(script.load_fault)
    return ScriptedEngine(config, script)
