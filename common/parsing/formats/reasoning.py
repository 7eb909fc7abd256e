"""The table of reasoning formats. syntax.py explains the columns."""

from .syntax import Channels, ReasoningBlock, ReasoningFormat
from .tool_calls import HARMONY, INKLING_CHANNELS, MUSE_CHANNELS, SOLAR_CHANNELS


def _channel_reasoning(name: str, channels: Channels) -> ReasoningFormat:
    def headers(header: str) -> tuple[str, str]:
        return header.strip(), channels.start + header

    blocks = tuple(ReasoningBlock(header, channels.ends) for header in headers(channels.thinking))
    wrappers = tuple((header, channels.ends[-1]) for header in headers(channels.answer))
    return ReasoningFormat(name, blocks, wrappers, channels)


def _tag_block(tag: str) -> ReasoningBlock:
    return ReasoningBlock(f"<{tag}>", (f"</{tag}>",))


_THINK = _tag_block("think")
_GRANITE_CLOSE = ("Here is my response:", "Here's my response:")

REASONING_FORMATS = {
    row.name: row
    for row in (
        ReasoningFormat("think", (_THINK,)),
        ReasoningFormat("mistral", (ReasoningBlock("[THINK]", ("[/THINK]",)), _THINK)),
        ReasoningFormat("seed", (_tag_block("seed:think"),)),
        ReasoningFormat("hy_v3", (_tag_block("think{suffix}"),)),
        ReasoningFormat(
            "gemma4",
            tuple(ReasoningBlock(f"<|channel>{name}", ("<channel|>",)) for name in ("thought", "")),
        ),
        ReasoningFormat("apertus", (ReasoningBlock("<|inner_prefix|>", ("<|inner_suffix|>",)),)),
        ReasoningFormat("kimi", (ReasoningBlock("◁think▷", ("◁/think▷",)),)),
        ReasoningFormat(
            "cohere",
            (ReasoningBlock("<|START_THINKING|>", ("<|END_THINKING|>",)),),
            (("<|START_RESPONSE|>", "<|END_RESPONSE|>"), ("<|START_TEXT|>", "<|END_TEXT|>")),
        ),
        ReasoningFormat("ernie45", (_THINK,), (("<response>", "</response>"),)),
        ReasoningFormat("hunyuan_a13b", (_THINK,), (("<answer>", "</answer>"),)),
        ReasoningFormat(
            "granite",
            (
                ReasoningBlock("Here is my thought process:", _GRANITE_CLOSE),
                ReasoningBlock("Here's my thought process:", _GRANITE_CLOSE),
            ),
        ),
        ReasoningFormat("minimax_m3", (_tag_block("mm:think"),)),
        ReasoningFormat("ernie55", (_tag_block("ernie:think"),)),
        ReasoningFormat(
            "k2_horizon", tuple(_tag_block(f"ifm|think{s}") for s in ("", "_fast", "_faster"))
        ),
        ReasoningFormat(
            "plamo3",
            (ReasoningBlock("<|plamo:begin_think:plamo|>", ("<|plamo:end_think:plamo|>",)),),
        ),
        ReasoningFormat("ergo", (ReasoningBlock("<ctrl1>", ("<ctrl2>",)),)),
        ReasoningFormat(
            "kimi_k3",
            (ReasoningBlock("<|open|>think<|sep|>", ("<|close|>think<|sep|>",)),),
            tuple(
                ("<|open|>response<|sep|>", f"<|close|>{tag}<|sep|>")
                for tag in ("response", "message")
            ),
        ),
        ReasoningFormat(
            "apriel",
            (ReasoningBlock("Here are my reasoning steps:", ("[BEGIN FINAL RESPONSE]",)),),
            (("[BEGIN FINAL RESPONSE]", "[END FINAL RESPONSE]"),),
        ),
        ReasoningFormat("functionary_v32", (), (("all\n", "<|eot_id|>"),)),
        ReasoningFormat(
            HARMONY,
            (ReasoningBlock("<|channel|>analysis<|message|>", ("<|end|>",)),),
            (("<|start|>assistant<|channel|>final<|message|>", "<|return|>"),),
        ),
        _channel_reasoning("muse", MUSE_CHANNELS),
        _channel_reasoning("inkling", INKLING_CHANNELS),
        _channel_reasoning("solar", SOLAR_CHANNELS),
    )
}
