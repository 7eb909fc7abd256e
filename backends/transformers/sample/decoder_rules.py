"""What an encoder-decoder checkpoint's generation_config makes its decoder write, or not write."""

from collections.abc import Iterator
from dataclasses import dataclass

from ..schedule.sequence import Sequence


@dataclass(frozen=True, slots=True, kw_only=True)
class DecoderRules:
    """Each field has the name and the meaning that it has in transformers' `GenerationConfig`."""

    decoder_start_token_id: int
    forced_bos_token_id: int | None = None
    forced_eos_token_id: tuple[int, ...] = ()
    eos_token_id: tuple[int, ...] = ()
    min_new_tokens: int = 0
    no_repeat_ngram_size: int = 0
    encoder_no_repeat_ngram_size: int = 0
    bad_words_ids: tuple[tuple[int, ...], ...] = ()
    suppress_tokens: tuple[int, ...] = ()
    begin_suppress_tokens: tuple[int, ...] = ()

    def forced_token(self, sequence: Sequence) -> int | None:
        """The token that must come next, whatever the model and the request prefer."""
        is_last = sequence.num_output_tokens == sequence.max_tokens - 1
        if is_last and sequence.grammar is None:
            stops = sequence.sampling.stop_token_ids
            if ends := [token for token in self.forced_eos_token_id if token in stops]:
                return ends[0]
        return None if sequence.num_output_tokens else self.forced_bos_token_id

    def banned_tokens(self, sequence: Sequence) -> list[int]:
        """A grammar overrules these bans, since together they could leave no token to choose."""
        if sequence.grammar:
            return []
        prompt = sequence.token_ids[: sequence.num_encoder_tokens]
        decoded = sequence.token_ids[sequence.num_encoder_tokens :]
        banned = [
            *self.suppress_tokens,
            *_completing_ngrams(decoded, decoded, self.no_repeat_ngram_size),
            *_completing_ngrams(decoded, prompt, self.encoder_no_repeat_ngram_size),
            *(last for *head, last in self.bad_words_ids if _tail(decoded, len(head)) == head),
        ]
        if not sequence.sampling.min_tokens and sequence.num_output_tokens < self.min_new_tokens:
            banned += self.eos_token_id
        if sequence.num_output_tokens == (0 if self.forced_bos_token_id is None else 1):
            banned += self.begin_suppress_tokens
        return banned


def _completing_ngrams(decoded: list[int], source: list[int], size: int) -> Iterator[int]:
    """The tokens with which `decoded` would end in one of the n-grams of `source`."""
    if size:
        head = _tail(decoded, size - 1)
        for end in range(size - 1, len(source)):
            if source[end - size + 1 : end] == head:
                yield source[end]


def _tail(token_ids: list[int], count: int) -> list[int]:
    return token_ids[-count:] if count else []
