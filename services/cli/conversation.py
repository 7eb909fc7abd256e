"""A conversation over the Backend contract, shown in a terminal as it streams."""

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

    def add(self, role: str, content: str, **fields: Any) -> None:
        self._options.Messages.add(role=role, content=content, **fields)

    def take_back_turn(self) -> None:
        """Forget everything since the user last spoke, that message included."""
        while self._options.Messages and self._options.Messages.pop().role != "user":
            pass

    def answer(self) -> list[pb.ToolCallDelta]:
        """Stream the assistant's next turn, and return the calls that it made."""
        stream = self._client.call("PredictStream", self._options)
        try:
            turn, last = self._read(stream)
        finally:
            stream.cancel()
            self.end_line()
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
        self._console.print(_describe_speed(last), style="dim")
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

    def _read(self, stream: Iterable[pb.Reply]) -> tuple[pb.ChatDelta, pb.Reply]:
        turn, reply = pb.ChatDelta(), pb.Reply()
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


def _describe_speed(last: pb.Reply) -> str:
    text = f"[{last.prompt_tokens} prompt tokens in {last.timing_prompt_processing / 1000:.2f} s"
    if last.tokens > 1 and last.timing_token_generation:
        rate = (last.tokens - 1) / last.timing_token_generation * 1000
        text += f", {last.tokens} tokens at {rate:.1f} a second"
    return text + "]"
