"""A request as the step thread sees it, and the part of it that one step computes."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from ....common.engine import Sampling, TokenLogprob
from .media import MediaInputs


class Grammar(Protocol):
    """A sequence's place in the grammar that its output must follow."""

    forced_tokens: list[int]

    @property
    def is_finished(self) -> bool: ...

    def forbidden(self, vocab_size: int) -> NDArray[np.bool_]: ...

    def advance(self, token_id: int) -> None: ...


class TokenRules(Protocol):
    """What the checkpoint itself makes its model write, or not write."""

    def forced_token(self, sequence: "Sequence") -> int | None: ...

    def adjust(self, row: Any, sequence: "Sequence", place: Callable[[Any], Any]) -> None: ...


@dataclass(eq=False, slots=True, weakref_slot=True)
class Sequence:
    # The request.
    token_ids: list[int]
    """The prompt, then the output. Zeros stand for input embeddings."""
    sampling: Sampling = field(default_factory=Sampling)
    max_tokens: int = 0
    adapter: str | None = None
    group: int = 0
    """The same for the sequences of one request, or 0 if it has no others."""
    grammar: Grammar | None = None
    embeddings: Any = None
    """[prompt tokens, hidden size]: the caller's numpy array."""
    media: MediaInputs | None = None
    salts: dict[int, bytes] = field(default_factory=dict)
    """By block index, a digest of whatever besides ids decides that block's keys and values."""
    hidden_states: list[Any] | None = None
    """Set for a pooling request, which collects these and samples nothing."""
    num_encoder_tokens: int = 0
    """How many tokens an encoder reads. The decoder's start token then ends the prompt."""
    decoder_rules: TokenRules | None = None
    num_prompt_tokens: int = field(init=False)

    # Its place in the schedule.
    num_computed: int = 0
    """How many positions have their keys and values in the cache."""
    num_cached: int | None = None
    """How many of them the prefix cache gave when the sequence first ran."""
    deadline: int = 0
    is_long: bool = False
    """Whether it has passed the length at which LongRoPE changes its frequencies."""
    draft: list[int] = field(default_factory=list)
    """Draft tokens, which the next step verifies."""

    # Its memory, which only the `CacheManager` writes.
    blocks: list[int] = field(default_factory=list)
    block_keys: list[bytes] = field(default_factory=list)
    window_blocks: list[int] = field(default_factory=list)
    """The sliding layers' blocks, if they have their own. The first `num_slid` were given back."""
    num_slid: int = 0
    state: int | None = None
    """The slot that holds the recurrent state after `num_computed` tokens, if there are any."""
    next_state: int | None = None
    """The slot that the next step writes."""
    checkpoints: list[int] = field(default_factory=list)
    """Positions at which a chunk should end, so that the state there can be cached."""
    last_snapshot: bytes | None = None

    # What one step leaves for the next.
    model_kwargs: dict[str, Any] | None = None
    """On the unpaged path, the sequence's own cache and what `generate` would keep beside it."""
    generator: Any = None
    """The sampler's source of random numbers."""
    prompt_logprobs: list[TokenLogprob] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.num_prompt_tokens = len(self.token_ids)

    def block_table(self, *, is_sliding: bool) -> list[int]:
        return (is_sliding and self.window_blocks) or self.blocks

    @property
    def num_output_tokens(self) -> int:
        return len(self.token_ids) - self.num_prompt_tokens

    @property
    def is_decoding(self) -> bool:
        return self.num_prompt_tokens <= self.num_computed == len(self.token_ids) - 1

    @property
    def first_text_position(self) -> int:
        """Where the ids that the decoder reads begin."""
        return self.num_prompt_tokens if self.embeddings is not None else self.num_encoder_tokens

    @property
    def forced_token(self) -> int | None:
        """The next token, if the checkpoint's generation_config leaves no choice."""
        return self.decoder_rules.forced_token(self) if self.decoder_rules else None

    @property
    def first_needed(self) -> int:
        """The first position whose output is still wanted, so that no cache can stand in for it."""
        if self.hidden_states is not None:
            return sum(map(len, self.hidden_states))
        last = len(self.token_ids) - 1
        if self.sampling.prompt_logprobs is None or self.num_output_tokens:
            return last
        return min(
            last, max(self.sampling.prompt_logprobs_start - 1, 0) + len(self.prompt_logprobs)
        )


@dataclass(frozen=True, slots=True)
class Chunk:
    """Positions `start` up to `end` of a sequence. The last `num_outputs` of them are read."""

    sequence: Sequence
    start: int
    end: int
    num_outputs: int

    def __len__(self) -> int:
        return self.end - self.start

    @property
    def token_ids(self) -> list[int]:
        known = self.sequence.token_ids[self.start : self.end]
        return known + self.sequence.draft[: len(self) - len(known)]

    @property
    def is_pooled(self) -> bool:
        return self.sequence.hidden_states is not None
