"""The table of formats. syntax.py explains the columns."""

from dataclasses import replace

from .syntax import (
    Block,
    CallSyntax,
    Envelope,
    Gemma,
    Json,
    Python,
    ReasoningFormat,
    Tagged,
    ToolFormat,
)

_ENVELOPE = Envelope()


def _json_block(tag: str) -> CallSyntax:
    return CallSyntax(f"<{tag}>\n", _ENVELOPE, close=f"\n</{tag}>", joiner="\n")


def _json_list(before: str, after: str = "", envelope: Envelope = _ENVELOPE) -> CallSyntax:
    return CallSyntax(f"{before}[", envelope, between=", ", close=f"]{after}")


def _python_list(before: str, after: str) -> CallSyntax:
    return CallSyntax(f"{before}[", Python(), "{name}", between=", ", close=f"]{after}")


def _function_block(tag: str, pad: str = "\n", trims_newline: bool = True) -> CallSyntax:
    parameter = Tagged(f"<parameter={{key}}>{pad}", f"{pad}</parameter>\n", trims_newline)
    head, tail = "<function={name}>\n", "</function>"
    return CallSyntax(f"<{tag}>\n", parameter, head, tail, close=f"\n</{tag}>", joiner="\n")


def _invoke_section(tag: str) -> CallSyntax:
    parameter = Tagged('<parameter name="{key}">', "</parameter>\n")
    head, tail = '<invoke name="{name}">\n', "</invoke>\n"
    return CallSyntax(f"<{tag}>\n", parameter, head, tail, between="", close=f"</{tag}>")


def _dsml(section: str, *hints: str, space: str = "") -> CallSyntax:
    tag = f"｜DSML｜{space}"
    return CallSyntax(
        f"<{tag}{section}>\n",
        Tagged(f'<{tag}parameter name="{{key}}" string="{{string}}">', f"</{tag}parameter>\n"),
        head=f'<{tag}invoke name="{{name}}">\n',
        tail=f"</{tag}invoke>\n",
        between="",
        close=f"</{tag}{section}>",
        open_optional=True,
        hints=hints,
    )


def _glm(gap: str, *hints: str) -> CallSyntax:
    pair = Tagged(f"<arg_key>{{key}}</arg_key>{gap}<arg_value>", f"</arg_value>{gap}")
    return CallSyntax(
        "<tool_call>", pair, f"{{name}}{gap}", "</tool_call>", joiner=gap, hints=hints
    )


def _hunyuan(separator: str, gap: str) -> CallSyntax:
    key = "<arg_key{suffix}>{key}</arg_key{suffix}>"
    return CallSyntax(
        "<tool_calls{suffix}>" + gap,
        Tagged(key + gap + "<arg_value{suffix}>", "</arg_value{suffix}>" + gap),
        head="<tool_call{suffix}>{name}" + separator + gap,
        tail="</tool_call{suffix}>" + gap,
        between="",
        close="</tool_calls{suffix}>",
    )


_LLAMA = CallSyntax("", Envelope(arguments_key="parameters"), between="; ", bare=True)
_DEEPSEEK_V31 = CallSyntax(
    "<｜tool▁calls▁begin｜>",
    Json(),
    head="<｜tool▁call▁begin｜>{name}<｜tool▁sep｜>",
    tail="<｜tool▁call▁end｜>",
    between="",
    close="<｜tool▁calls▁end｜>",
    open_optional=True,
)
_DEEPSEEK_V3 = replace(
    _DEEPSEEK_V31,
    head="<｜tool▁call▁begin｜>function<｜tool▁sep｜>{name}\n```json\n",
    tail="\n```<｜tool▁call▁end｜>",
    between="\n",
)
_KIMI = CallSyntax(
    "<|tool_calls_section_begin|>",
    Json(),
    head="<|tool_call_begin|>{header}<|tool_call_argument_begin|>",
    tail="<|tool_call_end|>",
    between="",
    close="<|tool_calls_section_end|>",
    open_optional=True,
)
_MISTRAL = (
    _json_list("[TOOL_CALLS]"),
    CallSyntax("[TOOL_CALLS]", Json(), "{name}[ARGS]", hints=("[ARGS]",)),
    CallSyntax("[TOOL_CALLS]", Json(), "{name}[CALL_ID]{id}[ARGS]", hints=("[ARGS]", "[CALL_ID]")),
)
_GRANITE3 = (
    replace(_json_list("<|tool_call|>"), hints=("<|tool_call|>",)),
    replace(_json_list("<tool_call>"), hints=("<tool_call>",)),
)
_COHERE = _json_list(
    "<|START_ACTION|>", "<|END_ACTION|>", Envelope("tool_name", "parameters", "tool_call_id")
)
_DSML = (
    _dsml("function_calls", "function_calls"),
    _dsml("tool_calls", "tool_calls>", "v4"),
    _dsml("calls", " calls>", " invoke name", "v4", "v41", space=" "),
)
_PYTHONIC = (
    replace(_python_list("", ""), bare=True),
    _python_list("<|python_start|>", "<|python_end|>"),
)
_LFM2 = (
    _python_list("<|tool_call_start|>", "<|tool_call_end|>"),
    _json_list("<|tool_call_start|>", "<|tool_call_end|>"),
)
_OLMO3 = CallSyntax(
    "<function_calls>", Python(True), "{name}", between="\n", close="</function_calls>"
)
_GEMMA4 = CallSyntax("<|tool_call>", Gemma('<|"|>'), "call:{name}", close="<tool_call|>")
_FUNCTIONGEMMA = CallSyntax(
    "<start_function_call>", Gemma("<escape>"), "call:{name}", close="<end_function_call>"
)

# Harmony's channels have their own reader. The row gives grammars the spelling of a call.
HARMONY = "harmony"
_HARMONY = CallSyntax(
    "<|channel|>commentary", Json(), " to=functions.{name} <|constrain|>json<|message|>"
)

TOOL_FORMATS = {
    row.name: row
    for row in (
        # A JSON object holds the name and the arguments.
        ToolFormat("hermes", (_json_block("tool_call"),)),
        ToolFormat("longcat", (_json_block("longcat_tool_call"),)),
        ToolFormat("llama_json", (_LLAMA, replace(_LLAMA, open="<|python_tag|>", bare=False))),
        ToolFormat("mistral", _MISTRAL),
        ToolFormat("granite3", _GRANITE3),
        ToolFormat("phi4_mini", (_json_list("functools"),)),
        ToolFormat("hunyuan_a13b", (_json_list("<tool_calls>", "</tool_calls>"),)),
        ToolFormat("cohere", (_COHERE,)),
        ToolFormat(
            "apertus", (_json_list("<|tools_prefix|>", "<|tools_suffix|>", Envelope(None)),)
        ),
        # The name is in a header, and JSON arguments follow.
        ToolFormat("deepseek_v3", (_DEEPSEEK_V3, _DEEPSEEK_V31)),
        ToolFormat("deepseek_v31", (_DEEPSEEK_V31, _DEEPSEEK_V3)),
        ToolFormat("kimi_k2", (_KIMI,)),
        # Tagged parameters with raw values.
        ToolFormat("qwen3_xml", (replace(_function_block("tool_call"), open_optional=True),)),
        ToolFormat("seed_oss", (_function_block("seed:tool_call", pad=""),)),
        ToolFormat("zaya", (_function_block("zyphra_tool_call"),)),
        ToolFormat("mimo", (_function_block("tool_call", pad="", trims_newline=False),)),
        ToolFormat("glm", (_glm("\n"), _glm("", "</arg_key><arg_value>", "glm47"))),
        ToolFormat("minimax_m2", (_invoke_section("minimax:tool_call"),)),
        ToolFormat("dots", (_invoke_section("dots_function_call"),)),
        ToolFormat("ernie55", (_invoke_section("ernie:tool_call"),)),
        ToolFormat("dsml", _DSML),
        ToolFormat("hy_v3", (_hunyuan("<tool_sep{suffix}>", gap="\n"),)),
        ToolFormat("hy_v4", (_hunyuan("", gap=""),)),
        # Python calls.
        ToolFormat("pythonic", _PYTHONIC),
        ToolFormat("lfm2", _LFM2),
        ToolFormat("olmo3", (_OLMO3,)),
        # Gemma notation.
        ToolFormat("gemma4", (_GEMMA4,), ("<|tool_response>",)),
        ToolFormat("functiongemma", (_FUNCTIONGEMMA,), ("<start_function_response>",)),
        # Channels.
        ToolFormat(HARMONY, (_HARMONY,), ("<|call|>", "<|return|>")),
    )
}

_THINK = Block("<think>", ("</think>",))
_GRANITE_CLOSE = ("Here is my response:", "Here's my response:")

REASONING_FORMATS = {
    row.name: row
    for row in (
        ReasoningFormat("think", (_THINK,)),
        ReasoningFormat("mistral", (Block("[THINK]", ("[/THINK]",)), _THINK)),
        ReasoningFormat("seed", (Block("<seed:think>", ("</seed:think>",)),)),
        ReasoningFormat("hy_v3", (Block("<think{suffix}>", ("</think{suffix}>",)),)),
        ReasoningFormat("gemma4", (Block("<|channel>thought", ("<channel|>",)),)),
        ReasoningFormat("apertus", (Block("<|inner_prefix|>", ("<|inner_suffix|>",)),)),
        ReasoningFormat("kimi", (Block("◁think▷", ("◁/think▷",)),)),
        ReasoningFormat(
            "cohere",
            (Block("<|START_THINKING|>", ("<|END_THINKING|>",)),),
            (("<|START_RESPONSE|>", "<|END_RESPONSE|>"), ("<|START_TEXT|>", "<|END_TEXT|>")),
        ),
        ReasoningFormat("ernie45", (_THINK,), (("<response>", "</response>"),)),
        ReasoningFormat("hunyuan_a13b", (_THINK,), (("<answer>", "</answer>"),)),
        ReasoningFormat(
            "granite",
            (
                Block("Here is my thought process:", _GRANITE_CLOSE),
                Block("Here's my thought process:", _GRANITE_CLOSE),
            ),
        ),
        ReasoningFormat(HARMONY, (Block("<|channel|>analysis<|message|>", ("<|end|>",)),)),
    )
}
