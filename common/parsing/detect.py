"""Chooses a model's formats from its chat template and the user's options."""

from dataclasses import dataclass, replace
from difflib import get_close_matches

from .formats.names import NONE, REASONING_NAMES, RESPONSE_TEMPLATE, TOOL_NAMES, normalize
from .formats.reasoning import REASONING_FORMATS
from .formats.syntax import ReasoningFormat, ToolFormat, marker_of
from .formats.tool_calls import GENERAL, HARMONY, TOOL_FORMATS
from .sample import Sample, best_fit

# A rule is a format and the strings that a template must all hold. The first match wins.
_Rules = tuple[tuple[str, ...], ...]
_HARMONY_RULE = (HARMONY, "<|channel|>", "<|message|>", "functions.")

_TOOL_RULES: _Rules = (
    _HARMONY_RULE,
    ("minimax_m3", "]<]minimax[>["),
    ("muse", "<atem:function_calls>"),
    ("inkling", "<|content_invoke_tool_json|>"),
    ("solar", "<|tool_call:begin|>"),
    ("kimi_k3", "<|open|>", "<|sep|>"),
    ("k2_horizon", "<ifm|tool_call>"),
    ("plamo3", "<|plamo:begin_"),
    ("step3", "<steptml:invoke"),
    ("gigachat35", "｜GCML｜"),
    ("gigachat3", "<|role_sep|>", "function"),
    ("iquest_q1", "<iquest_tool_call>"),
    ("xing4_0", "<param_key>"),
    ("minicpm5", "<param name="),
    ("internlm", "<|action_start|>"),
    ("nemotron", "<TOOLCALL>"),
    ("granite_20b_fc", "<function_call>"),
    ("gemma4", "<|tool_call>"),
    ("functiongemma", "<start_function_call>"),
    ("dsml", "｜DSML｜"),
    ("deepseek_v3", "<｜tool▁sep｜>", "```json"),
    ("deepseek_v31", "<｜tool▁sep｜>"),
    ("kimi_k2", "<|tool_calls_section_begin|>"),
    ("minimax_m2", "<minimax:tool_call>"),
    ("dots", "<dots_function_call>"),
    ("ernie55", "<ernie:tool_call>"),
    ("seed_oss", "seed:tool_call"),
    ("longcat", "<longcat_tool_call>", '"arguments"'),
    ("zaya", "<zyphra_tool_call>", "<function="),
    ("hy_v3", "<tool_sep", "<arg_key"),
    ("hy_v4", "<tool_calls", "<arg_key"),
    ("glm", "<arg_key>"),
    ("qwen3_xml", "<function=", "<parameter="),
    ("mistral", "[TOOL_CALLS]"),
    ("cohere", "<|START_ACTION|>"),
    ("apertus", "<|tools_prefix|>"),
    ("lfm2", "<|tool_call_start|>"),
    ("lfm2", "List of tools: "),
    ("olmo3", "<function_calls>", "<functions>"),
    ("granite3", "<|tool_call|>"),
    ("phi4_mini", "functools["),
    ("phi4_mini", "<|/tool|>"),
    ("hunyuan_a13b", "<tool_calls>", "<|extra_0|>"),
    ("jamba", "<tool_calls>["),
    ("llama_json", "<|header_start|>", '"parameters":'),
    ("pythonic", "<|header_start|>"),
    ("pythonic", "[func_name1("),
    ("hermes", "<tool_call>", "arguments"),
    ("llama_json", "<|start_header_id|>", '"parameters":'),
)

_REASONING_RULES: _Rules = (
    _HARMONY_RULE,
    ("gemma4", "<|channel>"),
    ("seed", "seed:think"),
    ("cohere", "<|START_THINKING|>"),
    ("mistral", "[THINK]"),
    ("minimax_m3", "<mm:think>"),
    ("ernie55", "<ernie:think>"),
    ("k2_horizon", "<ifm|think"),
    ("plamo3", "<|plamo:begin_", "think"),
    ("apriel", "Here are my reasoning steps:"),
    ("hy_v3", "<think{"),
    ("think", "<minimax:tool_call>"),
    ("hunyuan_a13b", "</think>", "<|extra_0|>"),
    ("ernie45", "<think>", "<response>"),
    ("ernie45", "</think>", "<response>"),
    ("hunyuan_a13b", "<think>", "<answer>"),
    ("hunyuan_a13b", "</think>", "<answer>"),
    ("think", "<think>"),
    ("think", "</think>"),
    ("granite", "Here is my thought process"),
    ("apertus", "<|inner_prefix|>"),
    ("kimi", "◁think▷"),
)

# A template cannot tell these apart, so there the parser's name decides.
_REFINES = {("mimo", "qwen3_xml"), ("hunyuan_a13b", "jamba"), ("hunyuan_a13b", "think")}
# These formats frame the whole turn, so their calls cannot be read without their reasoning row.
_WHOLE_TURN = (HARMONY, "muse", "inkling", "solar", "kimi_k3", "functionary_v32")


@dataclass(frozen=True, slots=True)
class Formats:
    tool: ToolFormat | None = None
    reasoning: ReasoningFormat | None = None
    use_response_template: bool = False
    reasons: tuple[str, ...] = ()
    warnings: tuple[str, ...] = ()


@dataclass(frozen=True, slots=True)
class _Choice:
    name: str | None
    why: str
    forced: bool = False
    row: ToolFormat | None = (
        None  # with its dialects in order, if a sample has shown which is first
    )


def choose_formats(
    template: str | None,
    *,
    tool_format: str | None = None,
    reasoning_format: str | None = None,
    tool_parser: str | None = None,
    reasoning_parser: str | None = None,
    has_response_template: bool = False,
    sample: Sample | None = None,
) -> Formats:
    """Tries `*_format`, the chat template, the checkpoint's response_template, then `*_parser`.

    The parser names come last because LocalAI guesses them from the model's id, often wrongly.
    With a `sample`, the template's word counts only for a format that reads its rendered call, and
    a model for which nothing else is found gets the general format.
    """
    chooser = _Chooser(template or "", has_response_template, sample)
    tool = chooser.choose("tool", tool_format, tool_parser, TOOL_NAMES, _TOOL_RULES)
    reasoning = chooser.choose(
        "reasoning", reasoning_format, reasoning_parser, REASONING_NAMES, _REASONING_RULES
    )
    # A response_template parses the whole output, so it cannot share the work with a table row.
    if tool.name == RESPONSE_TEMPLATE and reasoning.forced and reasoning.name != tool.name:
        chooser.warnings.append("the reasoning option rules out the checkpoint's response_template")
        chooser.has_response_template = False
        tool = chooser.choose("tool", None, tool_parser, TOOL_NAMES, _TOOL_RULES)
    if reasoning.name == RESPONSE_TEMPLATE and tool.name != RESPONSE_TEMPLATE:
        if reasoning.forced:
            chooser.warnings.append("a response_template needs tool_format:response_template too")
        chooser.has_response_template = False
        reasoning = chooser.choose(
            "reasoning", None, reasoning_parser, REASONING_NAMES, _REASONING_RULES
        )
    if tool.name in _WHOLE_TURN and reasoning.name not in (tool.name, NONE):
        reasoning = _Choice(tool.name, f"the tool format is {tool.name}")
    if tool.name is None and sample:
        why = (
            "no call syntax of this model's own is known, so tools are described in the system turn"
        )
        tool = _Choice(GENERAL, why)

    row = TOOL_FORMATS.get(tool.name or "")
    if row and sample and tool.forced and (fit := best_fit(sample, [row])):
        tool = replace(tool, row=fit.format)
    evidence = template or normalize(tool_format or tool_parser or "")
    return Formats(
        tool=tool.row or (row and row.preferring(evidence)),
        reasoning=REASONING_FORMATS.get(reasoning.name or ""),
        use_response_template=tool.name == RESPONSE_TEMPLATE,
        reasons=(
            f"tool format {tool.name or NONE}: {tool.why}",
            f"reasoning format {reasoning.name or NONE}: {reasoning.why}",
        ),
        warnings=tuple(dict.fromkeys(chooser.warnings)),
    )


class _Chooser:
    def __init__(self, template: str, has_response_template: bool, sample: Sample | None) -> None:
        self.sample = sample
        self.template = template
        self.has_response_template = has_response_template
        self.warnings: list[str] = []

    def choose(
        self,
        kind: str,
        override: str | None,
        hint: str | None,
        names: dict[str, str],
        rules: _Rules,
    ) -> _Choice:
        forced = self._resolve(f"{kind}_format", override, names)
        hinted = self._resolve(f"{kind}_parser", hint, names)
        if hinted == NONE:
            return _Choice(NONE, f"turned off by {kind}_parser:{hint}", forced=True)
        if forced:
            return _Choice(forced, f"set by {kind}_format:{override}", forced=True)

        choice = self._detect(rules)
        if kind == "tool" and self.sample:
            choice = self._verify(self.sample, choice, hinted)
        if choice is None and self.has_response_template:
            choice = _Choice(RESPONSE_TEMPLATE, "the checkpoint has a response_template")
        if hinted and (choice is None or (hinted, choice.name) in _REFINES):
            return _Choice(hinted, f"named by {kind}_parser:{hint}")
        if choice is None:
            return _Choice(None, "no known marker is in the chat template")
        if hinted and hinted != choice.name:
            note = f"{kind}_parser:{hint} is overruled; {kind}_format:{hint} would force it"
            return replace(choice, why=f"{choice.why} ({note})")
        return choice

    def _detect(self, rules: _Rules) -> _Choice | None:
        for name, *needles in rules:
            if all(needle in self.template for needle in needles):
                return _Choice(name, f"the chat template has {' and '.join(needles)}")
        return None

    def _verify(self, sample: Sample, marked: _Choice | None, hinted: str | None) -> _Choice | None:
        """`marked` is what the template's markers suggest. None leaves the choice to the hint."""
        names = dict.fromkeys([marked and marked.name, hinted, *TOOL_FORMATS])
        rows = [TOOL_FORMATS[name] for name in names if name in TOOL_FORMATS and name != GENERAL]
        if sample.text and (fit := best_fit(sample, (r.preferring(self.template) for r in rows))):
            # A template may ask the model for a marker, and then leave it out of past calls.
            asked = TOOL_FORMATS.get((marked and marked.name) or "")
            if asked and fit.format.dialects[0].bare and not asked.dialects[0].bare:
                return marked
            why = "it reads back the call that the chat template renders"
            if marked and marked.name == fit.format.name:
                why = f"{marked.why}, and its rendered call parses back"
            return _Choice(fit.format.name, why, row=fit.format)
        if row := TOOL_FORMATS.get(hinted or ""):
            # With no call to test, markers still outweigh a hint that the template never mentions.
            is_mentioned = any(marker_of(d.open) in self.template for d in row.dialects)
            return None if sample.text or is_mentioned else marked
        return marked

    def _resolve(self, option: str, value: str | None, names: dict[str, str]) -> str | None:
        if not value or not (spelling := normalize(value)):
            return None
        name = names.get(spelling)
        if name is None:
            near = get_close_matches(spelling, names, n=1)
            advice = f"did you mean {near[0]}?" if near else "docs/tool-calling.md lists the names"
            self.warnings.append(f"unknown {option} {value!r} is ignored; {advice}")
        elif name == RESPONSE_TEMPLATE and not self.has_response_template:
            self.warnings.append(f"{option}:{value} is ignored: no response_template is in use")
            return None
        return name
