"""Which formats are chosen, and why."""

import pytest

from enginebay.common.parsing import choose_formats

HERMES = '<tool_call>{"name": n, "arguments": a}</tool_call> <think>'


def chosen(template=None, **options):
    formats = choose_formats(template, **options)
    tool = (
        "response_template" if formats.use_response_template else formats.tool and formats.tool.name
    )
    return tool, formats.reasoning and formats.reasoning.name


@pytest.mark.parametrize(
    ("template", "options", "expected"),
    [
        (HERMES, {}, ("hermes", "think")),
        (HERMES, {"tool_parser": "qwen3_xml", "reasoning_parser": "granite"}, ("hermes", "think")),
        (HERMES, {"tool_format": "glm45", "reasoning_format": "seed_oss"}, ("glm", "seed")),
        (HERMES, {"tool_parser": "none", "tool_format": "glm"}, (None, "think")),
        (HERMES, {"tool_format": "None", "reasoning_parser": "none"}, (None, None)),
        (HERMES, {"reasoning_parser": "minimax-append-think"}, ("hermes", None)),
        (HERMES, {"has_response_template": True}, ("hermes", "think")),
        (
            HERMES,
            {"has_response_template": True, "tool_format": "hf"},
            ("response_template", "think"),
        ),
        ("", {"has_response_template": True, "tool_parser": "hermes"}, ("response_template", None)),
        ("", {"has_response_template": True, "reasoning_format": "none"}, (None, None)),
        (
            "",
            {"has_response_template": True, "tool_format": "glm", "reasoning_parser": "qwen3"},
            ("glm", "think"),
        ),
        ("", {"tool_parser": "qwen25", "reasoning_parser": "deepseek-r1"}, ("hermes", "think")),
        ("", {"tool_parser": "gpt-oss"}, ("harmony", "harmony")),
        ("", {"tool_parser": "hf"}, (None, None)),
        ("<function=f><parameter=k>", {"tool_parser": "mimo"}, ("mimo", None)),
        (
            "]<]minimax[>[ <minimax:tool_call>",
            {"tool_parser": "minimax_m2"},
            ("minimax_m3", "think"),
        ),
        ("<tool_calls> <|extra_0|> <think> <answer>", {}, ("hunyuan_a13b", "hunyuan_a13b")),
        ("<|tool_call|> Here is my thought process", {}, ("granite3", "granite")),
        ("<tool_sep{}> <arg_key{}> <think{}>", {}, ("hy_v3", "hy_v3")),
        ("message.tool_calls <tool_call> <arg_key>", {}, ("glm", None)),
    ],
)
def test_order(template, options, expected):
    assert chosen(template, **options) == expected


def test_every_name_that_localai_injects_is_known():
    tools = """hermes qwen3_xml llama3_json llama4_pythonic mistral deepseek_v3 glm45 glm47 gemma4
        granite4 minimax_m2 kimi_k2 olmo3 ernie45 phi4_mini_json openai"""
    reasoning = """qwen3 deepseek_r1 deepseek_v3 mistral glm45 gemma4 granite minimax_m2 kimi_k2
        nemotron_v3 olmo3 ernie45 openai_gptoss"""
    assert all(chosen(tool_parser=name)[0] for name in tools.split())
    assert all(chosen(reasoning_parser=name)[1] for name in reasoning.split())


def test_an_unknown_name_warns_with_a_hint_and_detection_goes_on():
    formats = choose_formats(HERMES, tool_format="hermez")
    assert formats.warnings == ("unknown tool_format 'hermez' is ignored; did you mean hermes?",)
    assert formats.tool.name == "hermes"


def test_an_overruled_name_is_explained():
    reason = choose_formats(HERMES, tool_parser="llama3_json").reasons[0]
    assert "<tool_call>" in reason and "tool_format:llama3_json would force it" in reason


@pytest.mark.parametrize(
    ("template", "name", "spelling"),
    [
        ("[TOOL_CALLS]", None, "[TOOL_CALLS]["),
        ("[TOOL_CALLS] [ARGS]", None, "[TOOL_CALLS]{name}[ARGS]"),
        ("[TOOL_CALLS] [CALL_ID] [ARGS]", None, "[TOOL_CALLS]{name}[CALL_ID]"),
        ("<｜DSML｜tool_calls>", None, "<｜DSML｜tool_calls>"),
        (None, "deepseek_v32", "<｜DSML｜function_calls>"),
        (None, "deepseek_v4", "<｜DSML｜tool_calls>"),
        (None, "deepseekv41", "<｜DSML｜ calls>"),
    ],
)
def test_the_models_own_dialect_comes_first(template, name, spelling):
    dialect = choose_formats(template, tool_parser=name).tool.dialects[0]
    assert (dialect.open + dialect.head).startswith(spelling)
