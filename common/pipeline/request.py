"""What a service asks of the core, and what it gets back."""

import asyncio
import secrets
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from ..chat.messages import Chat, Tool
from ..constraints import Constraint, ToolChoice
from ..engine import Disaggregation, FinishReason, PromptInfo, Sampling, TokenLogprob
from ..engine.tensor import Tensor
from ..media.inline import InlineMedia
from ..parsing import Content, Event

BASE_MODEL = "none"
"""The adapter name that turns LoRA off for a request."""


@dataclass(frozen=True, slots=True, kw_only=True)
class Request:
    prompt: Chat | str | list[int] | Tensor
    """Messages, raw text, token ids or input embeddings."""
    sampling: Sampling = field(default_factory=Sampling)
    """The core adds the model's own end-of-sequence ids to its `stop_token_ids`."""
    id: str = field(default_factory=lambda: secrets.token_hex(8))
    n: int = 1
    continue_final_message: bool = False
    """The output continues the last message, where it would otherwise begin a new turn."""
    add_generation_prompt: bool = True
    """End the prompt with the start of an assistant turn. A continued message needs none."""
    stop: Sequence[str] = ()
    include_stop: bool = False
    ignore_eos: bool = False
    thinking_token_budget: int | None = None
    """After this many tokens of reasoning, the model is made to answer."""
    constraint: Constraint | None = None
    tools: Sequence[Tool] = ()
    tool_choice: ToolChoice = field(default_factory=lambda: ToolChoice("auto"))
    parallel_tool_calls: bool = True
    finishes_calls: bool = False
    """Whether a call that the model begins must be well formed, even if no tool is strict."""
    media: Sequence[InlineMedia] = ()
    adapter: str | None = None
    """One adapter's name, or `BASE_MODEL`. None applies all that the model was loaded with."""
    disaggregation: Disaggregation | None = None
    detokenize: bool = True
    """Off, `Output.text` is filled only if there are stop strings or a grammar."""
    accepted: asyncio.Event = field(default_factory=asyncio.Event, compare=False)
    """The core sets it once it has found no mistake, and the request waits only for the engine."""

    @property
    def active_tools(self) -> Sequence[Tool]:
        return () if self.tool_choice.mode == "none" else self.tools


@dataclass(slots=True)
class Output:
    """What one of a request's `n` sequences gained since its last output."""

    index: int
    token_ids: list[int]
    text: str
    """As generated, markup included; without the stop token or stop string."""
    events: list[Event] | None
    """The same text, parsed. None if this request's output is not parsed."""
    logprobs: list[TokenLogprob] | None
    prompt: PromptInfo
    num_tokens: int
    """Generated so far, a stop token included."""
    finish_reason: FinishReason | None = None
    matched_stop: str | int | None = None
    prompt_token_ids: Sequence[int] = ()
    """As sent to the engine, so with one placeholder for each media item."""
    kv_transfer_params: dict[str, Any] | None = None

    @property
    def parsed(self) -> list[Event]:
        """`events`; or, if the output is not parsed, its text as content."""
        if self.events is not None:
            return self.events
        return [Content(self.text)] if self.text else []
