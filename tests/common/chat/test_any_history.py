"""For any template and any valid history, the prompt holds every message, call, result and tool."""

import itertools
import json
import random

import pytest

from enginebay.common.chat.messages import Chat, Message, PastCall, read_tools
from tests.common.chat.templates import SOURCES, template

SCHEMAS = [
    {"type": "string"},
    {"type": "integer", "description": "A count."},
    {"type": ["string", "null"]},
    {"type": "array"},
    {"type": "array", "items": {"type": "object", "properties": {"x": {"enum": [1, 2]}}}},
    {"type": "object"},
    {"anyOf": [{"type": "number"}, {"type": "null"}], "default": None},
    {"enum": ["a", "b"]},
    {},
    True,
]


class Conversation:
    """A random history, in which every text that must reach the model is a word of its own."""

    def __init__(self, seed):
        self._random = random.Random(seed)
        self._numbers = itertools.count(100)
        self.words = []
        count = self._random.randint(0, 2)
        self.tools = read_tools([self._tool() for _ in range(count)], "tools")
        steps = [self._say] * 5 + [self._round] * 2
        self.messages = [
            message
            for _ in range(self._random.randint(1, 7))
            for message in self._random.choice(steps)()
        ]

    def _word(self, kind):
        self.words.append(f"{kind}{next(self._numbers)}")
        return self.words[-1]

    def _tool(self):
        function = {"name": self._word("tool")}
        if self._random.random() < 0.5:
            function["description"] = self._word("purpose")
        if self._random.random() < 0.8:
            properties = {self._word("key"): self._random.choice(SCHEMAS) for _ in range(2)}
            function["parameters"] = {"type": "object", "properties": properties}
        return {"type": "function", "function": function}

    def _say(self):
        role = self._random.choice(["user"] * 3 + ["assistant"] * 2 + ["system", "developer"])
        return [Message(role, self._word(role))]

    def _round(self):
        calls = tuple(
            PastCall(f"id{len(self.words)}", self._word("call"), json.dumps({"a": self._word("v")}))
            for _ in range(self._random.randint(1, 3))
        )
        text = self._word("remark") if self._random.random() < 0.5 else ""
        results = [Message("tool", self._word("result"), tool_call_id=call.id) for call in calls]
        self._random.shuffle(results)
        return [Message("assistant", text, tool_calls=calls), *results]


@pytest.mark.parametrize("name", SOURCES)
def test_the_prompt_holds_the_whole_conversation(name):
    for seed in range(100):
        conversation = Conversation(seed)
        prompt = template(name).render(Chat(conversation.messages), conversation.tools)
        missing = [word for word in conversation.words if word not in prompt]
        assert not missing, (seed, missing, [m.role for m in conversation.messages])
