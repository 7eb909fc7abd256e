"""Rearranges a conversation into one that the template accepts, and loses nothing that was said."""

import hashlib
import itertools
import re
from collections import defaultdict, deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from ..parsing.formats.syntax import MISTRAL_ID
from ..parsing.writing import write_calls
from .messages import MediaSlot, Message, PastCall, decode_arguments
from .traits import TemplateTraits

KIMI_ID = re.compile(r"functions\..+:\d+")
INSTRUCTION_ROLES = ("system", "developer")
BLANK_QUESTION = Message("user", " ")  # Some templates refuse a message that is wholly empty.


@dataclass(frozen=True, slots=True)
class _Round:
    """An assistant's message with calls, and for each call the results that follow it."""

    message: Message
    results: list[list[Message]]


def reshape(messages: Sequence[Message], traits: TemplateTraits) -> list[Message]:
    if not traits.has_developer_role:
        messages = [replace(m, role="system") if m.role == "developer" else m for m in messages]
    instructions: list[Message] = []
    if traits.system != "anywhere":
        instructions = list(itertools.takewhile(lambda m: m.role in INSTRUCTION_ROLES, messages))
        messages = _with_instructions_as_text(messages[len(instructions) :])
    shaped = list(_shape_calls(messages, traits))
    if traits.must_alternate:
        shaped = _merge_neighbours(shaped)
    shaped = list(_fill_gaps(shaped, traits))
    return _place_instructions(_merged(instructions), shaped, traits) if instructions else shaped


def media_order(messages: Sequence[Message], traits: TemplateTraits) -> list[int]:
    """The indexes of the messages' media items, in the order in which `reshape` leaves them."""
    numbers = itertools.count()

    def numbered(part: str | MediaSlot) -> str | MediaSlot:
        return part if isinstance(part, str) else replace(part, number=next(numbers))

    shaped = reshape([replace(m, content=tuple(map(numbered, m.parts))) for m in messages], traits)
    return [part.number for m in shaped for part in m.parts if isinstance(part, MediaSlot)]


def _with_instructions_as_text(messages: Sequence[Message]) -> list[Message]:
    """A late system message stays where it is, since at the top it would undo the prefix cache.

    It joins the question or result before it. As a question of its own, it would make many
    templates drop the reasoning of the calls so far.
    """
    groups: list[list[Message]] = []
    notes: list[Message] = []
    for message, following in itertools.zip_longest(messages, messages[1:]):
        if message.role in INSTRUCTION_ROLES:
            notes.append(Message("user", ("<system>\n", *message.parts, "\n</system>")))
        else:
            groups.append([message])
        # Nothing may come between a call and its results.
        if notes and not (following and following.role in ("tool", *INSTRUCTION_ROLES)):
            if groups[-1][0].role == "assistant":
                groups.append([])
            groups[-1] += notes
            notes = []
    return [_merged(group) for group in groups]


def _place_instructions(
    instructions: Message, messages: list[Message], traits: TemplateTraits
) -> list[Message]:
    if traits.system == "first":
        return [instructions, *messages]
    question = replace(instructions, role="user")
    places = [index for index, message in enumerate(messages) if message.role == "user"]
    if not places:
        return [question, *messages]
    index = places[0 if traits.system == "in_first_question" else -1]
    messages[index] = _merged([question, messages[index]])
    return messages


def _shape_calls(messages: Sequence[Message], traits: TemplateTraits) -> Iterator[Message]:
    items = list(_link_results(messages, traits))
    answers = [i for i, m in enumerate(items) if isinstance(m, Message) and m.role == "assistant"]
    last_answer = max(answers, default=-1)
    for index, item in enumerate(items):
        if isinstance(item, Message):
            yield _lone_result(item, traits) if item.role == "tool" else item
            continue
        loses_text = traits.text_beside_calls == "lost" or (
            traits.text_beside_calls == "kept_until_answered" and index < last_answer
        )
        yield from _shape_round(item, traits, loses_text)


def _shape_round(item: _Round, traits: TemplateTraits, loses_text: bool) -> Iterator[Message]:
    message, results = item.message, list(itertools.chain(*item.results))
    if traits.calls == "in_content":
        yield _with_calls_as_text(message, traits)
        yield from (_lone_result(result, traits) for result in results)
        return
    if loses_text and message.text.strip():
        if traits.must_alternate:
            yield from _shape_round(item, traits.with_plain_history(), loses_text)
            return
        yield Message("assistant", message.content)
        message = replace(message, content="")
    if not traits.one_call_a_turn:
        yield from (message, *results)
        return
    for call, own_results in zip(message.tool_calls, item.results, strict=True):
        yield from (replace(message, tool_calls=(call,)), *own_results)
        message = Message("assistant")


def _with_calls_as_text(message: Message, traits: TemplateTraits) -> Message:
    calls = [(call.name, decode_arguments(call)) for call in message.tool_calls]
    ids = [call.id for call in message.tool_calls]
    text = write_calls(traits.tool_format.dialects[0], calls, ids)
    content = (*message.parts, "\n", text) if message.text else (*message.parts, text)
    return replace(message, content=content, tool_calls=())


def _lone_result(result: Message, traits: TemplateTraits) -> Message:
    if traits.takes_lone_results:
        return result
    return Message("user", ("<tool_response>\n", *result.parts, "\n</tool_response>"))


def _link_results(
    messages: Sequence[Message], traits: TemplateTraits
) -> Iterator[Message | _Round]:
    """Gives each call an id that the template accepts, and each result its call's id and name.

    Results come out in the order of their calls, as many templates show no ids.
    """
    numbers = itertools.count()
    pending = deque(messages)
    while pending:
        message = pending.popleft()
        if not message.tool_calls:
            yield _with_valid_id(message, traits) if message.role == "tool" else message
            continue
        calls = [replace(c, id=_call_id(c, next(numbers), traits)) for c in message.tool_calls]
        following: list[Message] = []
        while pending and pending[0].role == "tool":
            following.append(pending.popleft())
        results: list[list[Message]] = [[] for _ in calls]
        strays: list[Message] = []
        for result, index in zip(following, _calls_answered(message, following), strict=True):
            if index is None:
                strays.append(_with_valid_id(result, traits))
            else:
                call = calls[index]
                name = result.name or call.name
                results[index].append(replace(result, tool_call_id=call.id, name=name))
        yield _Round(replace(message, tool_calls=tuple(calls)), results)
        yield from strays


def _calls_answered(message: Message, results: Sequence[Message]) -> list[int | None]:
    """For each result, its call's index. One with no known id answers the earliest open call."""
    waiting = defaultdict[str, deque[int]](deque)
    for index, call in enumerate(message.tool_calls):
        waiting[call.id].append(index)
    by_id = [
        waiting[r.tool_call_id].popleft() if waiting[r.tool_call_id] else None for r in results
    ]
    unanswered = iter(sorted(itertools.chain(*waiting.values())))
    return [next(unanswered, None) if index is None else index for index in by_id]


def _with_valid_id(result: Message, traits: TemplateTraits) -> Message:
    call = PastCall(result.tool_call_id, result.name, "")
    return replace(result, tool_call_id=_call_id(call, 0, traits))


def _call_id(call: PastCall, number: int, traits: TemplateTraits) -> str:
    if traits.call_ids == "kimi" and not KIMI_ID.fullmatch(call.id):
        return f"functions.{call.name}:{number}"
    if not call.id or (traits.call_ids == "mistral" and not MISTRAL_ID.fullmatch(call.id)):
        return hashlib.sha256(f"{number}:{call.id}".encode()).hexdigest()[:9]
    return call.id


def _merge_neighbours(messages: Sequence[Message]) -> list[Message]:
    merged: list[Message] = []
    spoken = (m for m in messages if m.role != "assistant" or m.text or m.has_media or m.tool_calls)
    for (role, has_calls), run in itertools.groupby(spoken, lambda m: (m.role, bool(m.tool_calls))):
        items = list(run)
        merged += [_merged(items)] if role in ("user", "assistant") and not has_calls else items
    return merged


def _merged(messages: Sequence[Message]) -> Message:
    if len(messages) == 1:
        return messages[0]
    parts: list[str | MediaSlot] = []
    for message in messages:
        if message.text or message.has_media:
            parts += ("\n\n", *message.parts) if parts else message.parts
    reasoning = "\n\n".join(message.reasoning for message in messages if message.reasoning)
    return replace(messages[0], content=tuple(parts) or "", reasoning=reasoning)


def _fill_gaps(messages: Sequence[Message], traits: TemplateTraits) -> Iterator[Message]:
    """Adds the empty turns that a template insists on."""
    previous = None
    for message in messages:
        if (
            previous is None
            and message.role in ("assistant", "tool")
            and traits.needs_question_first
        ):
            yield BLANK_QUESTION
        if (previous, message.role) == ("tool", "user") and traits.answer_after_result is not None:
            yield Message("assistant", traits.answer_after_result)
        yield message
        previous = previous if message.role in INSTRUCTION_ROLES else message.role
    if previous is None and traits.needs_question_first:
        yield BLANK_QUESTION
