"""Bounds the output that a service keeps in order to send it whole."""

from ..errors import InvalidRequest
from ..limits import Limits
from .request import Output


class ReplyMeter:
    def __init__(self, limits: Limits) -> None:
        self._limit = limits.max_reply_tokens
        self._num_tokens = 0

    def add(self, output: Output) -> None:
        logprobs = output.logprobs or []
        if output.num_tokens == len(output.token_ids):  # It is the sequence's first output.
            logprobs = logprobs + (output.prompt.logprobs or [])
        self._num_tokens += len(output.token_ids) + sum(len(entry.top) for entry in logprobs)
        if self._num_tokens > self._limit:
            raise InvalidRequest(
                f"the reply has grown past {self._limit} tokens and top logprobs that must be "
                "sent together; ask for less, or raise max_reply_tokens"
            )
