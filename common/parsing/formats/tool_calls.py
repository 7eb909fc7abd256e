"""The table of tool-call formats. syntax.py explains the columns."""

from dataclasses import replace

from .syntax import (
    CallSyntax,
    Channels,
    Elements,
    Envelope,
    GemmaLiterals,
    JsonObject,
    PythonLiterals,
    Tagged,
    ToolFormat,
)

_ENVELOPE = Envelope()


def _json_block(tag: str) -> CallSyntax:
    return CallSyntax(f"<{tag}>\n", _ENVELOPE, close=f"\n</{tag}>", joiner="\n")


def _json_list(before: str, after: str = "", envelope: Envelope = _ENVELOPE) -> CallSyntax:
    return CallSyntax(f"{before}[", envelope, between=", ", close=f"]{after}")


def _python_list(before: str, after: str) -> CallSyntax:
    return CallSyntax(f"{before}[", PythonLiterals(), "{name}", between=", ", close=f"]{after}")


def _function_block(tag: str, pad: str = "\n", trims_newline: bool = True) -> CallSyntax:
    parameter = Tagged(f"<parameter={{key}}>{pad}", f"{pad}</parameter>\n", trims_newline)
    head, tail = "<function={name}>\n", "</function>"
    return CallSyntax(f"<{tag}>\n", parameter, head, tail, close=f"\n</{tag}>", joiner="\n")


def _invoke_section(tag: str, prefix: str = "") -> CallSyntax:
    parameter = Tagged(f'<{prefix}parameter name="{{key}}">', f"</{prefix}parameter>\n")
    head, tail = f'<{prefix}invoke name="{{name}}">\n', f"</{prefix}invoke>\n"
    return CallSyntax(f"<{tag}>\n", parameter, head, tail, between="", close=f"</{tag}>")


def _dsml(section: str, *hints: str, tag: str = "｜DSML｜") -> CallSyntax:
    opener = f'<{tag}parameter name="{{key}}"'
    return CallSyntax(
        f"<{tag}{section}>\n",
        Tagged(opener + ' string="{string}">', f"</{tag}parameter>\n", variants=(opener + ">",)),
        head=f'<{tag}invoke name="{{name}}">\n',
        tail=f"</{tag}invoke>\n",
        between="",
        close=f"</{tag}{section}>",
        open_optional=True,
        hints=hints,
    )


def _pairs(tag: str, gap: str, *hints: str, word: str = "arg") -> CallSyntax:
    pair = Tagged(f"<{word}_key>{{key}}</{word}_key>{gap}<{word}_value>", f"</{word}_value>{gap}")
    return CallSyntax(f"<{tag}>", pair, f"{{name}}{gap}", f"</{tag}>", joiner=gap, hints=hints)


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


def _plamo(part: str, inside: str) -> str:
    return f"<|plamo:begin_{part}:plamo|>{inside}<|plamo:end_{part}:plamo|>"


def _with_channels(name: str, channels: Channels, call: CallSyntax, stop: str) -> ToolFormat:
    joiner = call.joiner if call.between is not None else channels.ends[0] + channels.start
    return ToolFormat(name, (replace(call, joiner=joiner),), (stop,), channels)


_HERMES = _json_block("tool_call")
_BARE_LIST = replace(_json_list(""), bare=True)
_LLAMA = CallSyntax("", Envelope(arguments_key="parameters"), between="; ", bare=True)
_DEEPSEEK_V31 = CallSyntax(
    "<｜tool▁calls▁begin｜>",
    JsonObject(),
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
    JsonObject(),
    head="<|tool_call_begin|>{header}<|tool_call_argument_begin|>",
    tail="<|tool_call_end|>",
    between="",
    close="<|tool_calls_section_end|>",
    open_optional=True,
)
_MISTRAL = (
    _json_list("[TOOL_CALLS]"),
    CallSyntax("[TOOL_CALLS]", JsonObject(), "{name}[ARGS]", hints=("[ARGS]",)),
    CallSyntax(
        "[TOOL_CALLS]", JsonObject(), "{name}[CALL_ID]{id}[ARGS]", hints=("[ARGS]", "[CALL_ID]")
    ),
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
    _dsml("calls", " calls>", " invoke name", "v4", "v41", tag="｜DSML｜ "),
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
    "<function_calls>", PythonLiterals(True), "{name}", between="\n", close="</function_calls>"
)
_GEMMA4 = CallSyntax("<|tool_call>", GemmaLiterals('<|"|>'), "call:{name}", close="<tool_call|>")
_FUNCTIONGEMMA = CallSyntax(
    "<start_function_call>", GemmaLiterals("<escape>"), "call:{name}", close="<end_function_call>"
)

_GLM = (_pairs("tool_call", "\n"), _pairs("tool_call", "", "</arg_key><arg_value>", "glm47"))
_PHI4_MINI = (
    _json_list("functools"),
    replace(_json_list("<|tool_call|>", "<|/tool_call|>"), hints=("<|/tool|>",)),
)
_XLAM = (
    _BARE_LIST,
    replace(_json_list("```json\n", "\n```"), bare=True),
    _json_list("<tool_call>", "</tool_call>"),
    _json_list("[TOOL_CALLS]"),
)
_INTERNLM = CallSyntax("<|action_start|><|plugin|>\n", _ENVELOPE, close="<|action_end|>")
_GIGACHAT3 = (
    CallSyntax("<|message_sep|>\n\nfunction call<|role_sep|>\n", _ENVELOPE),
    CallSyntax("<|function_call|>", _ENVELOPE, hints=("<|function_call|>",)),
)
_MINIMAX_M1 = CallSyntax("<tool_calls>\n", _ENVELOPE, between="\n", close="\n</tool_calls>")
_COMMAND_R = _json_list("Action:\n```json\n", "\n```", Envelope("tool_name", "parameters"))
_FUNCTIONARY = CallSyntax("<function=", JsonObject(), "{name}>", close="</function>")
_FUNCTIONARY_V32 = (
    CallSyntax("", JsonObject(), "{name}\n", between=">>>", bare=True),
    CallSyntax(">>>", JsonObject(), "{name}\n"),
)
_PLAMO3 = CallSyntax(
    "<|plamo:begin_tool_requests:plamo|>",
    JsonObject(),
    head="<|plamo:begin_tool_request:plamo|>"
    + _plamo("tool_name", "{name}")
    + "<|plamo:begin_tool_arguments:plamo|><|plamo:constrain|>json<|plamo:msg|>",
    tail="<|plamo:end_tool_arguments:plamo|><|plamo:end_tool_request:plamo|>",
    between="",
    close="<|plamo:end_tool_requests:plamo|>",
    open_optional=True,
)
_K2_KEY = "<ifm|arg_key>{key}</ifm|arg_key>\n"
_K2_TAGGED = CallSyntax(
    "<ifm|tool_calls>\n",
    Tagged(
        f"{_K2_KEY}<ifm|arg_value>",
        "</ifm|arg_value>\n",
        variants=(_K2_KEY + "<ifm|arg_type>{stated}</ifm|arg_type>\n<ifm|arg_value>",),
    ),
    head="<ifm|tool_call>{name}\n",
    tail="</ifm|tool_call>\n",
    between="",
    close="</ifm|tool_calls>",
    open_optional=True,
)
_K2_HORIZON = (_K2_TAGGED, replace(_K2_TAGGED, arguments=_ENVELOPE, head="<ifm|tool_call>"))
_KIMI_K3 = CallSyntax(
    "<|open|>tools<|sep|>",
    Tagged(
        '<|open|>argument key="{key}" type="{type}"<|sep|>',
        "<|close|>argument<|sep|>",
        variants=('<|open|>argument key="{key}"<|sep|>',),
    ),
    head='<|open|>call tool="{name}" index="{counter}"<|sep|>',
    tail="<|close|>call<|sep|>",
    between="",
    close="<|close|>tools<|sep|>",
)
_MINICPM5 = CallSyntax(
    "<function",
    Tagged('<param name="{key}">', "</param>", allows_cdata=True),
    head=' name="{name}">',
    tail="</function>",
    joiner="\n",
)
_STEP3_TYPE = "function<｜tool_sep｜>"
_STEP3 = CallSyntax(
    "<｜tool_calls_begin｜>\n",
    Tagged('<steptml:parameter name="{key}">', "</steptml:parameter>\n"),
    head=f'<｜tool_call_begin｜>{_STEP3_TYPE}<steptml:invoke name="{{name}}">\n',
    tail="</steptml:invoke><｜tool_call_end｜>\n",
    between="",
    close="<｜tool_calls_end｜>",
)
_M3 = "]<]minimax[>["
_MINIMAX_M3 = CallSyntax(
    f"{_M3}<tool_call>\n",
    Elements(_M3),
    head=f'{_M3}<invoke name="{{name}}">',
    tail=f"{_M3}</invoke>\n",
    between="",
    close=f"{_M3}</tool_call>",
    open_optional=True,
)

MUSE_CHANNELS = Channels(
    "<|start|>assistant", ("<|eom|>", "<|eot|>"), " to=self<|message|>", " to=user<|message|>"
)
_MUSE_CALL = replace(
    _invoke_section("atem:function_calls", "atem:"), between=None, address=" to={name}<|message|>"
)
_INKLING_CALL = CallSyntax(
    "<|content_invoke_tool_json|>", Envelope(arguments_key="args"), address="{name}"
)
INKLING_CHANNELS = Channels(
    "<|message_model|>",
    ("<|end_message|>", "<|content_model_end_sampling|>"),
    "<|content_thinking|>",
    "<|content_text|>",
    call_kinds=(_INKLING_CALL.open,),
)
SOLAR_CHANNELS = Channels(
    "<|begin|>assistant", ("<|end|>", "<|calls|>"), "<|think|>", "<|content|>"
)
_SOLAR_CALL = CallSyntax(
    "<|tool_calls|>",
    JsonObject(),
    head="<|tool_call:begin|>{id}<|tool_call:name|>{name}<|tool_call:args|>",
    tail="<|tool_call:end|>",
    between="",
)

# For a model with no call syntax of its own. It is asked for the first dialect.
GENERAL = "general"
_GENERAL = (
    _HERMES,
    _json_list("<tool_call>", "</tool_call>"),
    replace(_LLAMA, arguments=_ENVELOPE),
    _BARE_LIST,
)

# Harmony's channels have their own reader. The row gives grammars the spelling of a call.
HARMONY = "harmony"
_HARMONY = CallSyntax(
    "<|channel|>commentary", JsonObject(), " to=functions.{name} <|constrain|>json<|message|>"
)

TOOL_FORMATS = {
    row.name: row
    for row in (
        # A JSON object holds the name and the arguments.
        ToolFormat("hermes", (_HERMES,)),
        ToolFormat(GENERAL, _GENERAL),
        ToolFormat("longcat", (_json_block("longcat_tool_call"),)),
        ToolFormat("minimax_m1", (_MINIMAX_M1,)),
        ToolFormat("llama_json", (_LLAMA, replace(_LLAMA, open="<|python_tag|>", bare=False))),
        ToolFormat("mistral", _MISTRAL),
        ToolFormat("granite3", _GRANITE3),
        ToolFormat("phi4_mini", _PHI4_MINI),
        ToolFormat("jamba", (_json_list("<tool_calls>", "</tool_calls>"),)),
        ToolFormat("nemotron", (_json_list("<TOOLCALL>", "</TOOLCALL>"),)),
        ToolFormat("xlam", _XLAM),
        ToolFormat("internlm", (_INTERNLM,)),
        ToolFormat("gigachat3", _GIGACHAT3),
        ToolFormat("granite_20b_fc", (CallSyntax("<function_call> ", _ENVELOPE, joiner="\n"),)),
        ToolFormat("ergo", (CallSyntax("<ctrl3>", _ENVELOPE, close="<ctrl4>"),)),
        ToolFormat("command_r", (_COMMAND_R,)),
        ToolFormat("hunyuan_a13b", (_json_list("<tool_calls>", "</tool_calls>"),)),
        ToolFormat("cohere", (_COHERE,)),
        ToolFormat(
            "apertus", (_json_list("<|tools_prefix|>", "<|tools_suffix|>", Envelope(None)),)
        ),
        # The name is in a header, and JSON arguments follow.
        ToolFormat("deepseek_v3", (_DEEPSEEK_V3, _DEEPSEEK_V31)),
        ToolFormat("deepseek_v31", (_DEEPSEEK_V31, _DEEPSEEK_V3)),
        ToolFormat("kimi_k2", (_KIMI,)),
        ToolFormat("plamo3", (_PLAMO3,), ("<|plamo:tag|>",)),
        ToolFormat("functionary", (_FUNCTIONARY,)),
        ToolFormat("functionary_v32", _FUNCTIONARY_V32),
        # Tagged parameters with raw values.
        ToolFormat("qwen3_xml", (replace(_function_block("tool_call"), open_optional=True),)),
        ToolFormat("seed_oss", (_function_block("seed:tool_call", pad=""),)),
        ToolFormat("zaya", (_function_block("zyphra_tool_call"),)),
        ToolFormat("mimo", (_function_block("tool_call", pad="", trims_newline=False),)),
        ToolFormat("glm", _GLM),
        ToolFormat("iquest_q1", (_pairs("iquest_tool_call", ""),)),
        ToolFormat("xing4_0", (_pairs("tool_call", "", word="param"), _HERMES)),
        ToolFormat("k2_horizon", _K2_HORIZON),
        ToolFormat("kimi_k3", (_KIMI_K3,)),
        ToolFormat("minicpm5", (_MINICPM5,)),
        ToolFormat("step3", (_STEP3, replace(_STEP3, head=_STEP3.head.replace(_STEP3_TYPE, "")))),
        ToolFormat("gigachat35", (_dsml("tool_calls", tag="｜GCML｜"),), ("<|message_sep|>",)),
        ToolFormat("minimax_m3", (_MINIMAX_M3,)),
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
        ToolFormat("gemma4", (_GEMMA4, replace(_GEMMA4, head=":{name}")), ("<|tool_response>",)),
        ToolFormat("functiongemma", (_FUNCTIONGEMMA,), ("<start_function_response>",)),
        # Channels.
        ToolFormat(HARMONY, (_HARMONY,), ("<|call|>", "<|return|>")),
        _with_channels("muse", MUSE_CHANNELS, _MUSE_CALL, stop="<|eot|>"),
        _with_channels("inkling", INKLING_CHANNELS, _INKLING_CALL, stop=INKLING_CHANNELS.ends[-1]),
        _with_channels("solar", SOLAR_CHANNELS, _SOLAR_CALL, stop="<|calls|>"),
    )
}
