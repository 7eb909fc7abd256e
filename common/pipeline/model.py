"""A loaded model: the one entry point that every service calls."""

from collections.abc import AsyncGenerator, Generator
from contextlib import aclosing, contextmanager

from ..budget import MemoryBudget
from ..config.schema import ModelConfig
from ..constraints.sandbox import GrammarSandbox
from ..engine import Engine
from ..errors import Overloaded
from .admission import Admission
from .attachments import Attachments
from .codec import Codec
from .defaults import usable_defaults
from .metrics import RequestRecord, Totals
from .planning import Plan, Planner
from .request import Output, Request
from .streams import interleave
from .thinking import generate_within_budget


class Model:
    def __init__(self, config: ModelConfig, codec: Codec, engine: Engine) -> None:
        self.config = config
        self.codec = codec
        self.engine = engine
        self.info = engine.info
        self.tokenizer = codec.tokenizer
        self.planner = Planner(config, codec, engine.info)
        self.validator = self.planner.validator
        self.attachments = Attachments(config, self.validator)
        self.sampling_defaults = usable_defaults(config, self.validator)
        self.budget = MemoryBudget(config.limits)
        self._grammars = GrammarSandbox(
            lambda: codec.tokenizer.backend.to_str(),
            self.planner.eos_token_ids,
            config.limits,
        )
        self.admission = Admission(config, self.planner, self._grammars, self.budget)
        self.totals = Totals()
        self.num_requests = 0
        """Waiting and running; each of a request's `n` sequences counts."""

    async def generate(self, request: Request) -> AsyncGenerator[Output, None]:
        """Yield outputs until each sequence has had one with a finish reason.

        A caller's mistake is raised before the first output. Closing the generator aborts the
        request, so iterate it under `aclosing`.
        """
        request = await self.attachments.read(request)
        self.validator.check_request(request)
        with self.admit(request.id, "generate", request.n) as record:
            async with self.admission.admit(request) as admitted:
                request.accepted.set()
                sequences = [self._run(plan, record) for plan in admitted.plans]
                merged = interleave(sequences, admitted.width) if request.n > 1 else sequences[0]
                unstarted = set(range(request.n))
                async with aclosing(merged) as outputs:
                    async for output in outputs:
                        if unstarted:
                            unstarted.discard(output.index)
                            if not unstarted:
                                admitted.note_all_started()
                        yield output

    async def close(self) -> None:
        await self.engine.close()
        await self._grammars.close()

    @contextmanager
    def admit(self, id: str, kind: str, num_sequences: int = 1) -> Generator[RequestRecord]:
        """Hold a place among the open requests, and log the request when it ends."""
        with RequestRecord(id, kind, self.totals, num_sequences) as record:
            limit = self.config.limits.max_requests
            if self.num_requests + num_sequences > limit:
                raise Overloaded(
                    f"{self.num_requests} requests are open and the limit is {limit}; "
                    "try again later, or raise max_requests"
                )
            self.num_requests += num_sequences
            try:
                yield record
            finally:
                self.num_requests -= num_sequences

    async def _run(self, plan: Plan, record: RequestRecord) -> AsyncGenerator[Output, None]:
        if plan.thinking is None:
            steps = self.engine.generate(plan.request)
        else:
            steps = generate_within_budget(self.engine, plan.request, plan.thinking, self.tokenizer)
        async with aclosing(steps):
            async for step in steps:
                if (output := plan.decoder.feed(step)) is None:
                    continue
                record.add(output)
                if output.finish_reason:
                    # After a stop string the engine is still at work; it must not wait for us.
                    await steps.aclose()
                if plan.watcher:
                    is_last = output.finish_reason is not None
                    if checks := plan.watcher.feed(output.text, output.events, is_last):
                        await self._grammars.check(checks)
                yield output
