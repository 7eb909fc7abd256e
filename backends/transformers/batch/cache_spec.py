"""What a model keeps for a sequence. Every runtime describes its caches in these terms."""

from dataclasses import dataclass

SLOTS_PER_SEQUENCE = 2
"""A step reads one slot of recurrent state and writes another."""


@dataclass(frozen=True, slots=True, kw_only=True)
class CacheSpec:
    """What one sequence costs in bytes, by kind of layer."""

    per_token: int = 0
    per_window_token: int = 0
    """In the sliding layers, which keep only the last `window` tokens."""
    window: int = 0
    longest_span: int = 0
    """The most tokens that must be computed in one chunk, as an image's may."""
    per_state: int = 0
    """One slot of recurrent state, on the paged path."""
    per_sequence: int = 0
    """The fixed part of a per-request cache."""

    def of_sequence(self, num_tokens: int, chunk_tokens: int) -> int:
        num_in_window = min(num_tokens, self.window + max(chunk_tokens, self.longest_span))
        fixed = self.per_sequence + SLOTS_PER_SEQUENCE * self.per_state
        return num_tokens * self.per_token + num_in_window * self.per_window_token + fixed
