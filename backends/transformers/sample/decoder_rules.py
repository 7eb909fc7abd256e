"""What a checkpoint's generation config makes its decoder write, or not write."""

from collections.abc import Callable
from typing import Any

from ....common.config.schema import GenerationRules
from ...shared.generation_rules import History, LogitRules
from ..batch.runner import Rows
from ..batch.sequence import Sequence


class DecoderRules:
    def __init__(self, rules: GenerationRules) -> None:
        self._rules = rules
        self._logit_rules = LogitRules(rules)

    def forced_token(self, sequence: Sequence) -> int | None:
        """The token that must come next, whatever the model and the request prefer."""
        is_last = sequence.num_output_tokens == sequence.max_tokens - 1
        if is_last and sequence.grammar is None:
            stops = sequence.sampling.stop_token_ids
            if ends := [token for token in self._rules.forced_eos_token_id if token in stops]:
                return ends[0]
        is_second = len(sequence.token_ids) - sequence.first_text_position == 1
        is_forced = is_second and not sequence.num_output_tokens
        return self._rules.forced_bos_token_id if is_forced else None

    def adjust(self, row: Rows, sequence: Sequence, place: Callable[[Any], Rows]) -> None:
        token_ids, start = sequence.token_ids, sequence.first_text_position
        history = History(
            prompt=token_ids[: sequence.num_encoder_tokens]
            or token_ids[start : sequence.num_prompt_tokens],
            decoded=token_ids[start:],
            num_output=sequence.num_output_tokens,
            has_grammar=sequence.grammar is not None,
            has_min_tokens=sequence.sampling.min_tokens > 0,
        )
        self._logit_rules.apply(row, history, place)
