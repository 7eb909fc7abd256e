"""The body of a chat completion, and the `Request` that it makes."""

from typing import TYPE_CHECKING, Any, ClassVar, Literal

from msgspec import Struct

from ....common.chat.messages import Chat, Message, read_past_calls, read_tools
from ....common.constraints import ToolChoice
from ....common.engine import Modality
from ....common.errors import InvalidRequest, Unsupported
from ....common.media.inline import InlineMedia
from ....common.pipeline.request import Request
from ..shared.body import Int64
from ..shared.choices import ChoicesBody
from ..shared.content import ContentReader, Part, WireContent, image_or_pdf, pdf
from ..shared.generation import read_sampling, template_variables

if TYPE_CHECKING:
    from ....common.pipeline.model import Model

URL_PARTS: dict[str, Modality] = {"video_url": "video", "audio_url": "audio"}


class MessageBody(Struct):
    """Other keys pass, since clients send back the whole message that they were given."""

    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: WireContent = None
    name: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None
    refusal: str | None = None
    tool_calls: Any = None
    tool_call_id: str | None = None
    function_call: Any = None
    audio: Any = None


class ChatBody(ChoicesBody, kw_only=True):
    unsupported: ClassVar[dict[str, tuple[Any, ...]]] = {
        "audio": (),
        "chat_template": (),
        "echo": (False,),
        "function_call": ("none", "auto"),
        "functions": ([],),
        "modalities": (["text"],),
        "moderation": (),
        "use_beam_search": (False,),
        "web_search_options": (),
    }

    messages: list[MessageBody]
    max_completion_tokens: Int64 | None = None
    logprobs: bool = False
    top_logprobs: Int64 = 0
    tools: Any = None
    tool_choice: str | dict[str, Any] = "auto"
    parallel_tool_calls: bool = True
    reasoning_effort: str = ""
    continue_final_message: bool = False
    add_generation_prompt: bool = True


def read_request(body: ChatBody, model: "Model") -> Request:
    if body.top_logprobs and not body.logprobs:
        raise InvalidRequest("top_logprobs needs logprobs; set that to true")
    if body.stream and body.prompt_logprobs is not None:
        raise InvalidRequest("a chat's chunks have no place for prompt_logprobs; turn off stream")
    messages, media = read_messages(body.messages)
    limit = body.max_tokens if body.max_completion_tokens is None else body.max_completion_tokens
    sampling = read_sampling(
        body,
        model,
        max_tokens=limit,
        logprobs=body.top_logprobs if body.logprobs else None,
        prompt_logprobs=body.prompt_logprobs,
    )
    return body.to_request(
        model,
        prompt=Chat(messages, template_variables(body, body.reasoning_effort)),
        media=media,
        sampling=sampling,
        tools=read_tools(body.tools, "tools"),
        tool_choice=ToolChoice.parse(body.tool_choice),
        parallel_tool_calls=body.parallel_tool_calls,
        continue_final_message=body.continue_final_message,
        add_generation_prompt=body.add_generation_prompt,
    )


def read_messages(bodies: list[MessageBody]) -> tuple[list[Message], list[InlineMedia]]:
    contents = ContentReader(_read_part)
    messages = [_read_message(body, f"messages[{i}]", contents) for i, body in enumerate(bodies)]
    return messages, contents.media


def _read_message(message: MessageBody, field: str, contents: ContentReader) -> Message:
    if message.function_call or message.audio:
        name = "function_call" if message.function_call else "audio"
        raise Unsupported(f"{field}.{name} is not supported; leave it out")
    return Message(
        role=message.role,
        content=contents.read(message.content or message.refusal, f"{field}.content"),
        name=message.name or "",
        reasoning=message.reasoning_content or message.reasoning or "",
        tool_calls=read_past_calls(message.tool_calls, f"{field}.tool_calls"),
        tool_call_id=message.tool_call_id or "",
    )


def _read_part(part: dict[str, Any], field: str) -> Part:
    kind = str(part.get("type"))
    match kind, part.get(kind):
        case "text" | "refusal", str(text):
            return text
        case "input_audio", {"data": str(data)}:
            return InlineMedia("audio", data, field)
        case "file", {"file_data": str(data)}:
            return pdf(data, field)
        case "image_url", {"url": str(data)} | str(data):
            return image_or_pdf(data, field)
        case _, {"url": str(data)} | str(data) if kind in URL_PARTS:
            return InlineMedia(URL_PARTS[kind], data, field)
    raise InvalidRequest(
        f"{field} is not a supported content part; use a well-formed text, image_url, "
        "video_url, audio_url, input_audio or file (a PDF in file_data) part"
    )
