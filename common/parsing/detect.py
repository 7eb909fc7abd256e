"""Chooses a model's formats from its chat template and the user's options."""

from dataclasses import dataclass
from difflib import get_close_matches

from .formats import HARMONY, REASONING_FORMATS, TOOL_FORMATS
from .names import NONE, REASONING_NAMES, RESPONSE_TEMPLATE, TOOL_NAMES, normalize
from .syntax import ReasoningFormat, ToolFormat

# A rule is a format and the strings that a template must all hold. The first match wins.
_Rules = tuple[tuple[str, ...], ...]
_UNSUPPORTED = "unsupported"
_HARMONY_RULE = (HARMONY, "<|channel|>", "<|message|>", "functions.")

_TOOL_RULES: _Rules = (
    (_UNSUPPORTED, "]<]minimax[>["),
    _HARMONY_RULE,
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
    ("pythonic", "<|header_start|>"),
    ("hermes", "<tool_call>", "arguments"),
    ("llama_json", "<|start_header_id|>", '"parameters":'),
)

_REASONING_RULES: _Rules = (
    _HARMONY_RULE,
    ("gemma4", "<|channel>"),
    ("seed", "seed:think"),
    ("cohere", "<|START_THINKING|>"),
    ("mistral", "[THINK]"),
    ("hy_v3", "<think{"),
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

# A template cannot tell these apart, and LocalAI never injects the first: there the name decides.
_REFINES = {"mimo": "qwen3_xml"}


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


def choose_formats(
    template: str | None,
    *,
    tool_format: str | None = None,
    reasoning_format: str | None = None,
    tool_parser: str | None = None,
    reasoning_parser: str | None = None,
    has_response_template: bool = False,
) -> Formats:
    """Tries `*_format`, the chat template, the checkpoint's response_template, then `*_parser`.

    The parser names come last because LocalAI guesses them from the model's id, often wrongly.
    """
    chooser = _Chooser(template or "", has_response_template)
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
    if tool.name == HARMONY and reasoning.name not in (HARMONY, NONE):
        reasoning = _Choice(HARMONY, "the tool format is harmony")

    row = TOOL_FORMATS.get(tool.name or "")
    evidence = template or normalize(tool_format or tool_parser or "")
    return Formats(
        tool=row.preferring(evidence) if row else None,
        reasoning=REASONING_FORMATS.get(reasoning.name or ""),
        use_response_template=tool.name == RESPONSE_TEMPLATE,
        reasons=(
            f"tool format {tool.name or NONE}: {tool.why}",
            f"reasoning format {reasoning.name or NONE}: {reasoning.why}",
        ),
        warnings=tuple(dict.fromkeys(chooser.warnings)),
    )


class _Chooser:
    def __init__(self, template: str, has_response_template: bool) -> None:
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
        if hinted and (choice is None or _REFINES.get(hinted, "") == choice.name):
            return _Choice(hinted, f"named by {kind}_parser:{hint}")
        if choice is None:
            return _Choice(None, "no known marker is in the chat template")
        if hinted and hinted != choice.name:
            note = f"{kind}_parser:{hint} is overruled; {kind}_format:{hint} would force it"
            return _Choice(choice.name, f"{choice.why} ({note})")
        return choice

    def _detect(self, rules: _Rules) -> _Choice | None:
        for name, *needles in rules:
            if all(needle in self.template for needle in needles):
                why = f"the chat template has {' and '.join(needles)}"
                if name != _UNSUPPORTED:
                    return _Choice(name, why)
                if not self.has_response_template:
                    self.warnings.append(f"this model's tool calls are not supported: {why}")
                    return _Choice(None, why)
                break
        if self.has_response_template:
            return _Choice(RESPONSE_TEMPLATE, "the checkpoint has a response_template")
        return None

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
