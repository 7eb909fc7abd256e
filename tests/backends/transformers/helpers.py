"""Requests to an engine, and transformers' own answers to compare them with."""

import asyncio
import contextlib
import random
import tempfile
import time
from dataclasses import dataclass

import torch
from msgspec.structs import replace
from transformers import AutoModelForCausalLM

from enginebay.backends import start_engine
from enginebay.common.config.resolve import resolve
from enginebay.common.config.schema import ModelSpec
from enginebay.common.engine import GenerateRequest, Sampling


@dataclass
class Reply:
    steps: list

    @property
    def token_ids(self):
        return [token for step in self.steps for token in step.token_ids]

    @property
    def logprobs(self):
        return [logprob for step in self.steps for logprob in step.logprobs or ()]

    @property
    def prompt(self):
        (prompt,) = [step.prompt for step in self.steps if step.prompt]
        return prompt

    @property
    def finish_reason(self):
        return self.steps[-1].finish_reason


@contextlib.asynccontextmanager
async def running_engine(model, adapters=(), **engine_args):
    """The embedded engine, in this process."""
    spec = ModelSpec(model=model, adapters=adapters, engine_args=engine_args)
    with tempfile.TemporaryDirectory() as scratch:
        engine = await start_engine(replace(resolve(spec, "transformers"), scratch_dir=scratch))
        try:
            yield engine
        finally:
            await engine.close()


def request(token_ids=(), max_tokens=12, **fields):
    """A greedy request, unless `fields`, of either struct, say otherwise."""
    own = {name: fields.pop(name) for name in GenerateRequest.__struct_fields__ if name in fields}
    sampling = Sampling(**{"max_tokens": max_tokens, "temperature": 0.0} | fields)
    return GenerateRequest(token_ids=list(token_ids), sampling=sampling, **own)


async def ask(engine, *args, **fields):
    return Reply([step async for step in engine.generate(request(*args, **fields))])


async def tokens_per_second(engine, num_streams, num_tokens):
    """With new prompts of 16 tokens, whose time counts."""
    started = time.perf_counter()
    prompts = [random_prompt(16, (started, index)) for index in range(num_streams)]
    replies = await asyncio.gather(*(ask(engine, prompt, num_tokens) for prompt in prompts))
    return sum(len(reply.token_ids) for reply in replies) / (time.perf_counter() - started)


def random_prompt(length, seed=0):
    return random.Random(f"{length} {seed}").choices(range(256), k=length)


def reference_model(folder, auto_class=AutoModelForCausalLM):
    return auto_class.from_pretrained(folder, dtype=torch.float32, experts_implementation="eager")


def greedy(model, token_ids=None, max_tokens=12, **inputs):
    if token_ids is not None:
        ids = torch.tensor([token_ids])
        inputs |= {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
    output = model.generate(**inputs, max_new_tokens=max_tokens, do_sample=False, eos_token_id=None)
    return output[0, -max_tokens:].tolist()


@torch.no_grad()
def reference_logprobs(model, token_ids):
    return model(torch.tensor([token_ids])).logits[0].log_softmax(-1)


def preempt_once(engine, after_tokens):
    """Preempt each sequence when it has this many output tokens, as a full cache would."""
    scheduler, done = engine.stepper.scheduler, set()
    schedule = scheduler.schedule

    def preempt_and_schedule():
        for sequence in set(scheduler.running) - done:
            if sequence.num_output_tokens >= after_tokens:
                done.add(sequence)
                scheduler._preempt(sequence)
        return schedule()

    scheduler.schedule = preempt_and_schedule


def assert_drained(engine):
    scheduler = engine.stepper.scheduler
    assert not scheduler.has_work
    assert all(pool.num_available == pool.num_blocks for pool in scheduler.memory.pools)


def capture_graphs(engine, capture, max_num_seqs):
    """Serve with graphs that `capture` records, as a load on CUDA would."""
    from enginebay.backends.transformers.hf.cuda.graphs import GraphedRunner

    stepper = engine.stepper
    stepper.runner = GraphedRunner(
        stepper.runner, capture, max_num_seqs, engine.info.context_length
    )
    return stepper.runner
