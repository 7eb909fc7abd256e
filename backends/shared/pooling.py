"""Reduces a text's hidden states to one embedding, as the checkpoint's pipeline asks."""

from collections.abc import Callable
from typing import Any

from ...common.config.schema import ModelConfig, Pooling
from ...common.errors import LoadError
from ...common.text.tokenizer import Tokenizer

Array = Any
"""A numpy array or a torch tensor. This module imports neither."""

REDUCERS: dict[str, Callable[[Array], Array]] = {
    "mean": lambda states: states.mean(0),
    "max": lambda states: states[states.argmax(0), range(states.shape[1])],
    "cls": lambda states: states[0],
    "last": lambda states: states[-1],
}


def pool_states(states: Array, pooling: Pooling) -> Array:
    """From [tokens, dim] to [dim]."""
    vector = REDUCERS[pooling.mode](states)
    return normalized(vector) if pooling.normalize else vector


def normalized(vector: Array) -> Array:
    return vector / ((vector * vector).sum() ** 0.5).clip(min=1e-12)


def answer_ids(config: ModelConfig) -> list[int]:
    """The ids of `Pooling.answers`."""
    answers = config.checkpoint.pooling.answers
    if not any(isinstance(answer, str) for answer in answers):
        return list(map(int, answers))
    tokenizer = Tokenizer.for_model(config)
    found = (tokenizer.backend.token_to_id(str(answer)) for answer in answers)
    if len(ids := [id for id in found if id is not None]) < len(answers):
        raise LoadError(
            f"{config.name} has no classifier, nor the tokens {answers} with which a language "
            "model ranks; load a reranker"
        )
    return ids


def answer_score(logits: Array) -> Array:
    """From the logits of `Pooling.answers` to a score, of shape [1]."""
    return logits[:1] - logits[1:].sum()
