"""A conversation over the Backend contract, shown in a terminal as it streams."""

import base64
import contextlib
import json
import re
from collections.abc import Iterable
from typing import Any

from rich.console import Console

from ..localai import backend_pb2 as pb
from ..localai.client import BackendClient

# A model's text must not be able to steer the terminal.
CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")
STYLES = {"user": "bold", "thinking": "dim italic", "call": "yellow", "result": "green"}


class Conversation:
    def __init__(self, client: BackendClient, options: pb.PredictOptions) -> None:
        self._client = client
        self._options = options
        self._options.UseTokenizerTemplate = True
        self._console = Console(markup=False, highlight=False, emoji=False, soft_wrap=True)
        self._speaker = ""
        self._num_accepted_images = 0

    def add(self, role: str, content: str, **fields: Any) -> None:
        self._options.Messages.add(role=role, content=content, **fields)

    def set_system(self, text: str) -> None:
        """Replace the system message; an empty text removes it."""
        messages = self._options.Messages
        if messages and messages[0].role == "system":
            del messages[0]
        if text:
            messages.insert(0, pb.Message(role="system", content=text))

    def attach_image(self, file: bytes) -> None:
        """The contract has no images within messages, so each goes with every later request."""
        self._options.Images.append(base64.b64encode(file).decode())

    def clear(self) -> None:
        messages = self._options.Messages
        del messages[sum(message.role == "system" for message in messages) :]
        del self._options.Images[:]
        self._num_accepted_images = 0

    def take_back_turn(self) -> None:
        """Forget everything since the user last spoke, that message and its images included."""
        del self._options.Images[self._num_accepted_images :]
        while self._options.Messages and self._options.Messages.pop().role != "user":
            pass

    def answer(self) -> list[pb.ToolCallDelta]:
        """Stream the assistant's next turn, and return the calls that it made.

        Ctrl-C ends the turn early, and what was said so far stays in the conversation.
        """
        stream = self._client.call("PredictStream", self._options)
        try:
            turn, last = self._read(stream)
        finally:
            stream.cancel()
            self.end_line()
        self._num_accepted_images = len(self._options.Images)
        calls = [
            {"id": c.id, "type": "function", "function": {"name": c.name, "arguments": c.arguments}}
            for c in turn.tool_calls
        ]
        self.add(
            "assistant",
            turn.content.strip(),
            reasoning_content=turn.reasoning_content,
            tool_calls=json.dumps(calls) if calls else "",
        )
        self._console.print(_describe_speed(last) if last else "[stopped]", style="dim")
        return list(turn.tool_calls)

    def show(self, speaker: str, text: str) -> None:
        if text and speaker != self._speaker:
            self.end_line()
            self._speaker = speaker
            self._console.print(f"{speaker}> ", style="cyan", end="")
        self._console.print(CONTROL_CHARACTERS.sub("", text), style=STYLES.get(speaker), end="")

    def end_line(self) -> None:
        if self._speaker:
            self._console.print()
        self._speaker = ""

    def _read(self, stream: Iterable[pb.Reply]) -> tuple[pb.ChatDelta, pb.Reply | None]:
        """The turn, and its last reply unless Ctrl-C came first."""
        turn, reply = pb.ChatDelta(), pb.Reply()
        with contextlib.suppress(KeyboardInterrupt):
            for reply in stream:
                for delta in reply.chat_deltas or [pb.ChatDelta(content=reply.message.decode())]:
                    self.show("thinking", delta.reasoning_content)
                    self.show("assistant", delta.content)
                    for call in delta.tool_calls:
                        self.show("call", f"{call.name}({call.arguments})")
                        self.end_line()
                    turn.content += delta.content
                    turn.reasoning_content += delta.reasoning_content
                    turn.tool_calls.extend(delta.tool_calls)
            return turn, reply
        return turn, None


def _describe_speed(last: pb.Reply) -> str:
    text = f"[{last.prompt_tokens} prompt tokens in {last.timing_prompt_processing / 1000:.2f} s"
    if last.tokens > 1 and last.timing_token_generation:
        rate = (last.tokens - 1) / last.timing_token_generation * 1000
        text += f", {last.tokens} tokens at {rate:.1f} a second"
    return text + "]"
