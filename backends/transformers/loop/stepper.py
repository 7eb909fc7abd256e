"""One step: schedule, run the model, sample, and say what each request gained."""

import logging
import math
from dataclasses import dataclass, field

from ....common.engine import FinishReason, PromptInfo, Step, TokenLogprob
from ....common.errors import EnginebayError, EngineError, InvalidRequest, Overloaded
from ..batch.inputs import unencoded_media
from ..batch.media import MediaItem
from ..batch.runner import Rows, Runner
from ..batch.sequence import Chunk, Sequence
from ..sample.rules import not_a_number
from ..schedule.scheduler import Scheduler
from ..schedule.speculation import Drafter

log = logging.getLogger(__name__)

Result = tuple[Sequence, Step | EnginebayError | list[MediaItem]]
"""With items, the sequence has left the scheduler, to come back once they are encoded."""


@dataclass(slots=True)
class Progress:
    """What a sequence gains from its chunk."""

    chunk: Chunk
    logits: Rows | None = None
    """Rows to sample from: one for the last known token, and one for each draft token."""
    token_ids: list[int] = field(default_factory=list)
    logprobs: list[TokenLogprob] = field(default_factory=list)
    finish_reason: FinishReason | None = None
    error: EnginebayError | None = None


class Stepper:
    def __init__(self, scheduler: Scheduler, runner: Runner, drafter: Drafter) -> None:
        self.scheduler = scheduler
        self.runner = runner
        self._drafter = drafter

    def step(self) -> list[Result]:
        chunks: list[Chunk] = []
        set_aside: list[Result] = []
        for chunk in self.scheduler.schedule():
            if items := unencoded_media(chunk):
                self.scheduler.remove(chunk.sequence)
                if not chunk.sequence.num_output_tokens:  # It will find a prefix afresh.
                    chunk.sequence.num_cached = None
                set_aside.append((chunk.sequence, items))
            else:
                chunks.append(chunk)
        batches = self.runner.batches(chunks) if chunks else []
        progress = [each for batch in batches for each in self._run(batch)]
        # Each round samples one more position of the sequences whose drafts still hold.
        sampling = [each for each in progress if each.logits is not None]
        while sampling:
            sampling = self._sample_round(sampling)
        return set_aside + [(each.chunk.sequence, self._conclude(each)) for each in progress]

    def _run(self, chunks: list[Chunk]) -> list[Progress]:
        """If a batch fails, its chunks run alone, so that only those at fault fail."""
        try:
            outputs = self.runner.run(chunks)
        except Exception as error:  # The edge between a model's code and the other requests.
            failure = self.explain(error)
        else:
            return [_read(self.runner, *each) for each in zip(chunks, outputs, strict=True)]
        if len(chunks) == 1:
            return [Progress(chunks[0], error=failure)]
        return [each for chunk in chunks for each in self._run([chunk])]

    def _sample_round(self, batch: list[Progress]) -> list[Progress]:
        sequences = [each.chunk.sequence for each in batch]
        try:
            rows = [each.logits[len(each.token_ids)] for each in batch if each.logits is not None]
            tokens = self.runner.sampler.sample(rows, sequences)
            logprobs = _score_wanted(self.runner, rows, sequences, tokens)
        except Exception as error:  # As in `_run`.
            failure = self.explain(error)
        else:
            for index, (each, token) in enumerate(zip(batch, tokens, strict=True)):
                _accept(each, token, logprobs.get(index))
            return [each for each in batch if _draft_holds(each)]
        if len(batch) == 1:
            batch[0].error = failure
            return []
        return [held for each in batch for held in self._sample_round([each])]

    def _conclude(self, progress: Progress) -> Step | EnginebayError:
        chunk, sequence = progress.chunk, progress.chunk.sequence
        if progress.error:
            # A NaN may have reached blocks that it filled, which others must not inherit.
            self.scheduler.remove(sequence, forget=isinstance(progress.error, EngineError))
            return progress.error
        sequence.num_computed = len(sequence.token_ids) - 1 if progress.token_ids else chunk.end
        self.scheduler.memory.commit(chunk)
        sequence.draft = []
        if progress.finish_reason:
            self.scheduler.remove(sequence)
        elif sequence.is_decoding and self.runner.takes_drafts:
            sequence.draft = self._drafter.propose(sequence, len(self.scheduler.running))
        prompt = None
        if progress.token_ids and len(progress.token_ids) == sequence.num_output_tokens:
            scored = None if sequence.sampling.prompt_logprobs is None else sequence.prompt_logprobs
            num_tokens = sequence.num_encoder_tokens or sequence.num_prompt_tokens
            prompt = PromptInfo(num_tokens, sequence.num_cached or 0, scored)
        return Step(progress.token_ids, progress.logprobs or None, prompt, progress.finish_reason)

    def explain(self, error: Exception) -> EnginebayError:
        """What to tell the request for which the model raised this."""
        is_out_of_memory = self.runner.is_out_of_memory(error)
        if isinstance(error, EnginebayError):
            return error
        if is_out_of_memory:
            log.warning("a step ran out of memory")
            return Overloaded(
                "the engine ran out of memory on this request; send a shorter prompt or smaller "
                "media, or lower max_num_batched_tokens or kv_cache_memory_bytes"
            )
        log.error("a step failed", exc_info=error)
        return EngineError(f"the model failed on this request: {type(error).__name__}: {error}")


def _read(runner: Runner, chunk: Chunk, rows: Rows) -> Progress:
    """Keep the hidden states or score the prompt, and leave the rows that are for sampling."""
    sequence = chunk.sequence
    if sequence.hidden_states is not None:
        sequence.hidden_states.append(runner.to_numpy(rows))
        is_done = chunk.end == sequence.num_prompt_tokens
        return Progress(chunk, finish_reason="stop" if is_done else None)
    scored_ids = sequence.token_ids[chunk.end - chunk.num_outputs + 1 : chunk.end + 1]
    if count := len(scored_ids):
        num_top = sequence.sampling.prompt_logprobs or 0
        scored = runner.sampler.score(rows[:count], scored_ids, [num_top] * count)
        if any(math.isnan(each.logprob) for each in scored):
            return Progress(chunk, error=not_a_number())
        sequence.prompt_logprobs += scored
    return Progress(chunk, rows[count:] if count < len(rows) else None)


def _score_wanted(
    runner: Runner, rows: list[Rows], sequences: list[Sequence], tokens: list[int | EnginebayError]
) -> dict[int, TokenLogprob]:
    wanted = [
        (index, token, sequence.sampling.logprobs)
        for index, (sequence, token) in enumerate(zip(sequences, tokens, strict=True))
        if sequence.sampling.logprobs is not None and isinstance(token, int)
    ]
    if not wanted:
        return {}
    indices, token_ids, num_top = map(list, zip(*wanted, strict=True))
    scored = runner.sampler.score([rows[index] for index in indices], token_ids, num_top)
    return dict(zip(indices, scored, strict=True))


def _accept(progress: Progress, token: int | EnginebayError, logprob: TokenLogprob | None) -> None:
    if not isinstance(token, int):
        progress.error = token
        return
    sequence = progress.chunk.sequence
    is_forced = sequence.forced_token is not None
    sequence.token_ids.append(token)
    progress.token_ids.append(token)
    if logprob:
        progress.logprobs.append(logprob)
    try:
        # A forced BOS is no part of a grammar's text, and a forced EOS cuts the text short.
        progress.finish_reason = _at_limit(sequence) if is_forced else _advance(sequence, token)
    except InvalidRequest as error:
        progress.error = error


def _advance(sequence: Sequence, token: int) -> FinishReason | None:
    sampling, grammar = sequence.sampling, sequence.grammar
    if token in sampling.stop_token_ids:
        return "stop"
    if grammar:
        grammar.advance(token)
        may_stop = sampling.stop_token_ids and sequence.num_output_tokens >= sampling.min_tokens
        if grammar.is_finished and not may_stop:
            return "stop"
    return _at_limit(sequence)


def _at_limit(sequence: Sequence) -> FinishReason | None:
    return "length" if sequence.num_output_tokens >= sequence.max_tokens else None


def _draft_holds(progress: Progress) -> bool:
    if progress.error or progress.finish_reason or progress.logits is None:
        return False
    count, draft = len(progress.token_ids), progress.chunk.sequence.draft
    return count < len(progress.logits) and progress.token_ids[-1] == draft[count - 1]
