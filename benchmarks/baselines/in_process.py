"""Engines called directly: `python -m ...in_process SOCKET_FD NAME MODEL_DIR JSON_ARGUMENTS`.

Each line on the socket holds jobs, and is answered with a line that holds their summary.
"""

import asyncio
import json
import os
import socket
import sys
import uuid
from typing import Any

import msgspec
import uvloop
from transformers import AutoModelForCausalLM, AutoTokenizer

from enginebay.services.bench.load import Client, RequestFailed, Trace, run_load
from enginebay.services.bench.summary import Summary
from enginebay.services.bench.workload import Job


class Baseline:
    def __init__(self, path: str) -> None:
        self._tokenizer = AutoTokenizer.from_pretrained(path)

    async def run(self, job: Job, trace: Trace) -> None:
        token_ids = self._tokenizer.encode(job.text)
        trace.num_prompt_tokens = len(token_ids)
        await self.generate(token_ids, job.max_tokens, trace)

    async def generate(self, token_ids: list[int], max_tokens: int, trace: Trace) -> None:
        raise NotImplementedError


class Generate(Baseline):
    """transformers' `generate`, one request at a time."""

    def __init__(self, path: str, **args: Any) -> None:
        super().__init__(path)
        self._model = AutoModelForCausalLM.from_pretrained(path, **args)

    async def generate(self, token_ids: list[int], max_tokens: int, trace: Trace) -> None:
        import torch

        def note(*_: object, **__: object) -> torch.Tensor:
            trace.note_arrival()
            return torch.tensor([False])

        self._model.generate(
            torch.tensor([token_ids]),
            do_sample=False,
            max_new_tokens=max_tokens,
            eos_token_id=None,
            stopping_criteria=[note],
        )


class ContinuousBatching(Baseline):
    """transformers' own."""

    def __init__(self, path: str, **args: Any) -> None:
        from transformers import ContinuousBatchingConfig, GenerationConfig

        super().__init__(path)
        model = AutoModelForCausalLM.from_pretrained(path, **args)
        self._manager = model.init_continuous_batching(
            GenerationConfig(do_sample=False, eos_token_id=-1),
            ContinuousBatchingConfig(num_blocks=64, max_batch_tokens=256),
        )
        self._manager.start()

    async def generate(self, token_ids: list[int], max_tokens: int, trace: Trace) -> None:
        id, results = uuid.uuid4().hex, asyncio.Queue()
        self._manager.register_result_handler(id, results.put_nowait)
        self._manager.add_request(token_ids, id, max_tokens, streaming=True, eos_token_id=-1)
        result = None
        while not (result and result.is_finished()):
            result = await results.get()
            trace.note_arrival()
        if result.error:
            raise RequestFailed(result.error)
        trace.num_tokens = len(result.generated_tokens)


class Vllm(Baseline):
    def __init__(self, path: str, **args: Any) -> None:
        from vllm.engine.arg_utils import AsyncEngineArgs
        from vllm.usage.usage_lib import UsageContext
        from vllm.v1.engine.async_llm import AsyncLLM

        super().__init__(path)
        self._llm = AsyncLLM.from_engine_args(
            AsyncEngineArgs(model=path, **args), usage_context=UsageContext.OPENAI_API_SERVER
        )

    async def generate(self, token_ids: list[int], max_tokens: int, trace: Trace) -> None:
        from vllm.inputs import tokens_input
        from vllm.sampling_params import RequestOutputKind, SamplingParams

        params = SamplingParams(
            max_tokens=max_tokens,
            temperature=0,
            ignore_eos=True,
            detokenize=False,
            output_kind=RequestOutputKind.DELTA,
        )
        async for output in self._llm.generate(tokens_input(token_ids), params, uuid.uuid4().hex):
            trace.note_arrival()
            trace.num_tokens += len(output.outputs[0].token_ids)


class Sglang(Baseline):
    def __init__(self, path: str, **args: Any) -> None:
        from sglang.srt.entrypoints.engine import Engine

        super().__init__(path)
        self._engine = Engine(model_path=path, host="127.0.0.1", **args)

    async def generate(self, token_ids: list[int], max_tokens: int, trace: Trace) -> None:
        params = {"max_new_tokens": max_tokens, "temperature": 0, "ignore_eos": True}
        async for chunk in await self._engine.async_generate(
            input_ids=token_ids, sampling_params=params, stream=True
        ):
            trace.note_arrival()
            trace.num_tokens = chunk["meta_info"]["completion_tokens"]


async def serve(client: Client, connection: socket.socket) -> None:
    reader, writer = await asyncio.open_connection(sock=connection, limit=1 << 24)
    async for line in reader:
        jobs, concurrency = msgspec.json.decode(line, type=tuple[list[Job], int])
        run = await run_load(client, jobs, concurrency=concurrency, pid=os.getpid())
        writer.write(msgspec.json.encode(Summary.of(run)) + b"\n")


async def main(descriptor: str, name: str, path: str, arguments: str) -> None:
    baselines = {baseline.__name__: baseline for baseline in Baseline.__subclasses__()}
    client = baselines[name](path, **json.loads(arguments))
    await serve(client, socket.socket(fileno=int(descriptor)))


if __name__ == "__main__":
    uvloop.run(main(*sys.argv[1:]))
