"""What the parser emits. These are not frozen, as that would triple the cost of building one."""

from dataclasses import dataclass


@dataclass(slots=True)
class Content:
    text: str


@dataclass(slots=True)
class Reasoning:
    text: str


@dataclass(slots=True)
class CallStart:
    index: int
    id: str
    name: str


@dataclass(slots=True)
class CallArguments:
    """The next piece of the call's JSON object."""

    index: int
    text: str


@dataclass(slots=True)
class CallEnd:
    """The call is whole, and its arguments are a valid JSON object."""

    index: int


@dataclass(slots=True)
class CallFailed:
    """A started call was cut off or is not valid. `text` is what the model wrote for it."""

    index: int
    text: str


Event = Content | Reasoning | CallStart | CallArguments | CallEnd | CallFailed
