"""llama.cpp or OpenVINO GenAI, called directly. It runs in the peers' own environment.

usage: serve.py SOCKET_FD llama.cpp|openvino MODEL THREADS

It first writes the seconds that the load took. Then each line on the socket holds prompts, as ids,
and a number of tokens to generate for them all at once, greedily. The answer holds the seconds at
which each round of tokens was ready.
"""

import functools
import importlib
import json
import math
import socket
import sys
import time
from collections.abc import Callable, Iterator

import numpy as np

MAX_TOKENS, PAGE = 16384, 256
Generate = Callable[[list[list[int]], int], Iterator[None]]
Prepare = Callable[[int, int], Generate]
"""Takes the number of streams, and the most tokens in each."""


def llama_cpp(path: str, threads: int) -> Prepare:
    import llama_cpp as llama

    llama.llama_backend_init()
    model = llama.llama_model_load_from_file(path.encode(), llama.llama_model_default_params())
    vocab_size = llama.llama_vocab_n_tokens(llama.llama_model_get_vocab(model))
    batch = llama.llama_batch_init(MAX_TOKENS, 0, 1)

    def prepare(num_streams: int, length: int) -> Generate:
        settings = llama.llama_context_default_params()
        settings.n_ctx = settings.n_batch = num_streams * length
        settings.n_seq_max = num_streams
        settings.n_threads = settings.n_threads_batch = threads
        context = llama.llama_init_from_model(model, settings)

        def decode(sequences: list[list[int]], position: int) -> list[list[int]]:
            batch.n_tokens, last_rows = 0, []
            for sequence, token_ids in enumerate(sequences):
                for offset, token in enumerate(token_ids):
                    row, batch.n_tokens = batch.n_tokens, batch.n_tokens + 1
                    batch.token[row], batch.pos[row] = token, position + offset
                    batch.n_seq_id[row], batch.seq_id[row][0] = 1, sequence
                    batch.logits[row] = offset == len(token_ids) - 1
                last_rows.append(batch.n_tokens - 1)
            if status := llama.llama_decode(context, batch):
                raise RuntimeError(f"llama_decode returned {status}")
            rows = (llama.llama_get_logits_ith(context, row) for row in last_rows)
            return [[int(np.ctypeslib.as_array(row, [vocab_size]).argmax())] for row in rows]

        def generate(prompts: list[list[int]], count: int) -> Iterator[None]:
            llama.llama_memory_clear(llama.llama_get_memory(context), False)
            latest = decode(prompts, 0)
            yield
            for position in range(len(prompts[0]), len(prompts[0]) + count - 1):
                latest = decode(latest, position)
                yield

        return generate

    return prepare


def openvino(path: str, threads: int) -> Prepare:
    import openvino as ov
    import openvino_genai as genai

    scheduler = genai.SchedulerConfig()
    scheduler.cache_size, scheduler.max_num_batched_tokens = 1, 512
    properties = {"INFERENCE_NUM_THREADS": threads}
    pipeline = genai.ContinuousBatchingPipeline(path, scheduler, "CPU", properties)

    def generate(prompts: list[list[int]], count: int) -> Iterator[None]:
        settings = genai.GenerationConfig(max_new_tokens=count, ignore_eos=True)
        handles = [
            pipeline.add_request(index, ov.Tensor(np.array([prompt], np.int64)), settings)
            for index, prompt in enumerate(prompts)
        ]
        while pipeline.has_non_finished_requests():
            pipeline.step()
            if handles[-1].can_read():
                handles[-1].read()
                yield

    return lambda *_: generate


def main(descriptor: str, name: str, path: str, threads: str) -> None:
    load = {"llama.cpp": llama_cpp, "openvino": openvino}[name]
    importlib.import_module("llama_cpp" if load is llama_cpp else "openvino_genai")
    started = time.perf_counter()
    prepare = functools.cache(load(path, int(threads)))
    prepare(1, PAGE)
    with socket.socket(fileno=int(descriptor)).makefile("rw", buffering=1) as connection:
        print(time.perf_counter() - started, file=connection, flush=True)
        for line in connection:
            prompts, count = json.loads(line)
            generate = prepare(len(prompts), math.ceil((len(prompts[0]) + count) / PAGE) * PAGE)
            started = time.perf_counter()
            times = [time.perf_counter() - started for _ in generate(prompts, count)]
            print(json.dumps(times), file=connection, flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
