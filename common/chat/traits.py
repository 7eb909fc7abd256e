"""What one chat template can take. Most are narrower than the API, each in its own way."""

from dataclasses import dataclass, replace
from typing import Literal, Self

from ..parsing import TOOL_FORMATS, ToolFormat
from ..parsing.formats.tool_calls import GENERAL


@dataclass(frozen=True, slots=True, kw_only=True)
class TemplateTraits:
    content_as_parts: bool = False
    has_developer_role: bool = False
    system: Literal["anywhere", "first", "in_first_question", "in_last_question"] = "anywhere"
    needs_reasoning: bool = False
    """Every assistant message must have the field, if only an empty one."""

    must_alternate: bool = False
    """Neighbouring messages of one role have to be merged."""
    needs_question_first: bool = False
    answer_after_result: str | None = None
    """The assistant message that has to stand between a result and a user's message."""

    tools: Literal["variable", "with_system", "functions", "described"] = "variable"
    """Where the tools go: in `tools`; there and in a system message's `tools` field; as JSON in
    `functions`; or, if the template has no place for them, in the system turn's text."""
    needs_tool_list: bool = False
    """`tools` cannot be None."""
    needs_full_schemas: bool = False

    calls: Literal["mapping", "string", "in_content"] = "mapping"
    """How a past call's arguments are passed, or that we write the call into the text."""
    calls_need_tools: bool = False
    """Past calls are rendered only if the request offers tools."""
    tool_format: ToolFormat = TOOL_FORMATS[GENERAL]
    """The syntax of the calls and descriptions that we write."""
    call_ids: Literal["any", "mistral", "kimi"] = "any"
    null_content_beside_calls: bool = False
    text_beside_calls: Literal["kept", "kept_until_answered", "lost"] = "kept"
    one_call_a_turn: bool = False
    takes_lone_results: bool = True
    """Whether it shows a tool message that does not follow a call which it has rendered."""

    def with_plain_history(self) -> Self:
        """Asks no more of the template than alternating user and assistant text."""
        return replace(
            self,
            system="first" if self.system == "anywhere" else self.system,
            must_alternate=True,
            needs_question_first=True,
            calls="in_content",
            takes_lone_results=False,
        )
