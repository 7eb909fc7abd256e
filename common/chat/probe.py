"""Learns what a chat template can do by rendering small conversations through it.

Each probe tries some settings of the traits, from the one that changes a conversation least, and
keeps the first under which the prompt shows everything that was sent.
"""

import contextlib
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from ..engine import Modality
from ..errors import InvalidRequest
from ..parsing.sample import Sample
from .messages import MediaSlot, Message, PastCall, Tool
from .traits import TemplateTraits

Render = Callable[[Sequence[Message], Sequence[Tool], TemplateTraits], str]

QUESTION, FOLLOW_UP = Message("user", "probe-question"), Message("user", "probe-follow-up")
ANSWER, REMARK = Message("assistant", "probe-answer"), Message("assistant", "probe-remark")
SYSTEM = Message("system", "probe-system")
ARGUMENTS = {"probe_count": 7, "probe_key": "probe-value"}
FIRST_CALL = PastCall("a1b2c3d4e", "probe_tool", ARGUMENTS)
SECOND_CALL = PastCall("f5g6h7i8j", "probe_tool", ARGUMENTS | {"probe_key": "probe-other"})
CALL = Message("assistant", tool_calls=(FIRST_CALL,))
RESULT = Message("tool", "probe-result", tool_call_id=FIRST_CALL.id)
SECOND_RESULT = Message("tool", "probe-outcome", tool_call_id=SECOND_CALL.id)
TOOL: Tool = {
    "type": "function",
    "function": {
        "name": "probe_tool",
        "description": "probe-description",
        "parameters": {
            "type": "object",
            "properties": {
                "probe_count": {"type": "integer", "description": "a count"},
                "probe_key": {"type": "string", "description": "a key"},
            },
            "required": ["probe_key"],
        },
    },
}
UNTIDY_TOOL: Tool = {
    "type": "function",
    "function": {"name": "probe_tool", "parameters": {"properties": {"probe_key": True}}},
}


def probe_traits(source: str, render: Render) -> TemplateTraits:
    prober = _Prober(render)
    if "[TOOL_CALLS]" in source:
        prober.traits = TemplateTraits(call_ids="mistral")
    elif "<|tool_call_argument_begin|>" in source:
        prober.traits = TemplateTraits(call_ids="kimi")
    prober.probe_turns()
    # A template that prints any role as it is would pass the probe for a developer's message.
    prober.probe_system(names_developer="'developer'" in source or '"developer"' in source)
    prober.probe_tools()
    prober.probe_calls()
    prober.probe_text_beside_calls()
    return prober.traits


def probe_sample(render: Render, traits: TemplateTraits) -> Sample:
    """The template's own rendering of a call, from the start of the assistant's turn."""
    if traits.calls == "in_content":
        return Sample(_attempt(render, [QUESTION], traits), "", TOOL, ARGUMENTS)
    call, answer = (
        _attempt(render, [QUESTION, *turn], traits, [TOOL]).rpartition(QUESTION.text)[2]
        for turn in ([CALL, RESULT], [ANSWER, FOLLOW_UP])
    )
    shared = _shared_start(call, answer)
    if shared.rfind("<") > shared.rfind(">"):  # The two turns begin with different tags.
        shared = shared[: shared.rfind("<")]
    return Sample(shared, call[len(shared) :].partition(RESULT.text)[0], TOOL, ARGUMENTS)


def probe_placeholder(render: Render, traits: TemplateTraits, modality: Modality) -> str:
    """What the template writes for one media item, or nothing if it cannot be told."""
    message = Message("user", ("probe-before", MediaSlot(modality), "probe-after"))
    between = _attempt(render, [message], traits).partition("probe-before")[2]
    placeholder = between.rpartition("probe-after")[0].strip()
    return "" if "'type'" in placeholder else placeholder  # A text-only template prints the list.


class _Prober:
    def __init__(self, render: Render) -> None:
        self._render = render
        self.traits = TemplateTraits()

    def probe_turns(self) -> None:
        if not self._settle([QUESTION], content_as_parts=(False, True)):
            self._settle([QUESTION], tools=("functions",))
        self._settle([SYSTEM, QUESTION], needs_tool_list=(False, True))
        self._settle([QUESTION, ANSWER, FOLLOW_UP], needs_reasoning=(False, True))
        self._settle([QUESTION, FOLLOW_UP, ANSWER, REMARK, QUESTION], must_alternate=(False, True))
        self._settle([ANSWER, QUESTION], needs_question_first=(False, True))

    def probe_system(self, names_developer: bool) -> None:
        developer = Message("developer", "probe-developer")
        if names_developer:
            self._settle([developer, QUESTION], has_developer_role=(True, False))
        second, late = Message("system", "probe-second"), Message("system", "probe-late")
        history = [SYSTEM, developer, second, QUESTION, ANSWER, late, FOLLOW_UP]
        # DeepSeek's templates take a system message anywhere, but move its text to the top.
        is_in_place = (
            late.text in _attempt(self._render, history, self.traits).partition(ANSWER.text)[2]
        )
        places = ("anywhere", "first", "in_first_question")
        self._settle(history, system=places if is_in_place else places[1:])

    def probe_tools(self) -> None:
        for tools in dict.fromkeys((self.traits.tools, "with_system", "described")):
            self.traits = replace(self.traits, tools=tools)
            prompt = _attempt(self._render, [QUESTION], self.traits, [TOOL])
            if "probe-description" in prompt and "probe_key" in prompt:
                break
        unasked = (_attempt(self._render, [m], self.traits, [TOOL]) for m in (ANSWER, SYSTEM))
        if not all("probe_key" in prompt for prompt in unasked):
            self.traits = replace(self.traits, needs_question_first=True)
        # A refusal of an untidy schema is handled when it happens. Silence would go unnoticed.
        prompt = _attempt(self._render, [QUESTION], self.traits, [UNTIDY_TOOL])
        self.traits = replace(
            self.traits, needs_full_schemas=bool(prompt) and "probe_key" not in prompt
        )

    def probe_calls(self) -> None:
        self._probe_arguments()
        as_text = replace(self.traits, calls="in_content")
        if not self._shows([QUESTION, CALL, RESULT, ANSWER, FOLLOW_UP], as_text):
            self.traits = replace(self.traits, takes_lone_results=False)
        self._settle([QUESTION, CALL, RESULT, FOLLOW_UP], answer_after_result=(None, "", " "))
        # Mistral Nemo puts the system text in the last question, and loses it if a call follows.
        self._settle(
            [SYSTEM, QUESTION, CALL, RESULT], system=(self.traits.system, "in_last_question")
        )
        self._settle(
            [CALL, RESULT, QUESTION], needs_question_first=(self.traits.needs_question_first, True)
        )
        if "probe-value" not in _attempt(self._render, [QUESTION, CALL, RESULT], self.traits):
            self.traits = replace(self.traits, calls_need_tools=True)
        both = Message("assistant", tool_calls=(FIRST_CALL, SECOND_CALL))
        self._settle([QUESTION, both, RESULT, SECOND_RESULT], one_call_a_turn=(False, True))

    def probe_text_beside_calls(self) -> None:
        again = Message("assistant", ANSWER.text, tool_calls=(SECOND_CALL,))
        spoken = [QUESTION, replace(CALL, content=REMARK.text), RESULT]
        if not self._shows(spoken, self.traits):
            self.traits = replace(self.traits, text_beside_calls="lost")
        elif not self._shows([*spoken, ANSWER, FOLLOW_UP], self.traits):
            self.traits = replace(self.traits, text_beside_calls="kept_until_answered")
        # DeepSeek V3's template garbles every round of calls but the first.
        self._settle([*spoken, again, SECOND_RESULT], calls=(self.traits.calls, "in_content"))

    def _probe_arguments(self) -> None:
        for calls in ("mapping", "string"):
            for null_content in (False, True):
                candidate = replace(
                    self.traits, calls=calls, null_content_beside_calls=null_content
                )
                prompt = _attempt(self._render, [QUESTION, CALL, RESULT], candidate, [TOOL])
                # A template that wants a string prints a mapping in Python's notation.
                if (
                    "probe-value" in prompt
                    and RESULT.text in prompt
                    and str(ARGUMENTS) not in prompt
                ):
                    self.traits = candidate
                    return
        self.traits = replace(self.traits, calls="in_content")

    def _settle(self, messages: Sequence[Message], **trait: Sequence[Any]) -> bool:
        """Gives one trait the first of its values that shows `messages`, if there is one."""
        [(name, values)] = trait.items()
        for value in values:
            if self._shows(messages, candidate := replace(self.traits, **{name: value})):
                self.traits = candidate
                return True
        return False

    def _shows(self, messages: Sequence[Message], traits: TemplateTraits) -> bool:
        calls = [call for message in messages for call in message.tool_calls]
        prompt = _attempt(self._render, messages, traits, [TOOL] if calls else ())
        texts = [message.text for message in messages]
        texts += ["probe-other" if call is SECOND_CALL else "probe-value" for call in calls]
        return all(text in prompt for text in texts)


def _shared_start(text: str, other: str) -> str:
    """The start of `text` that `other` has too, blank space aside."""
    visible = (char for char in other if not char.isspace())
    for index, char in enumerate(text):
        if not char.isspace() and char != next(visible, None):
            return text[:index].rstrip()
    return text


def _attempt(
    render: Render, messages: Sequence[Message], traits: TemplateTraits, tools: Sequence[Tool] = ()
) -> str:
    with contextlib.suppress(InvalidRequest):
        return render(messages, tools, traits)
    return ""
