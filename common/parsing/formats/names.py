"""The parser names of vLLM and SGLang, past and present, and the format that each one means."""

from .reasoning import REASONING_FORMATS
from .tool_calls import TOOL_FORMATS

NONE = "none"
RESPONSE_TEMPLATE = "response_template"

_TOOL_ALIASES = {
    "hermes": "qwen3_json granite4 ernie45 ripple qwen qwen25 trinity smollm3",
    "llama_json": "llama3_json llama4_json llama3",
    "granite3": "granite",
    "phi4_mini": "phi4_mini_json",
    "cohere": "cohere_command3 cohere_command4",
    "apertus": "apertus2509",
    "deepseek_v3": "deepseekv3",
    "deepseek_v31": "deepseekv31",
    "qwen3_xml": "qwen3_coder step3p5 step5 granite_toolcall_parser nanbeige qwen4",
    "zaya": "zaya_xml zyphra_xml",
    "glm": "glm45 glm47 ling3 poolside_v1 flint spark25",
    "dsml": "deepseek_v32 deepseek_v4 deepseek_v41 deepseekv32 deepseekv4 deepseekv41",
    "hy_v3": "hunyuan",
    "internlm": "interns1",
    "gigachat35": "gigachat4",
    "muse": "muse_glimmer musespark",
    "inkling": "inkling2",
    "pythonic": "llama4_pythonic",
    "harmony": "openai gpt_oss",
    RESPONSE_TEMPLATE: "hf beam",
    NONE: "",
}

_REASONING_ALIASES = {
    "think": """
        deepseek_r1 deepseek_v3 deepseek_v4 deepseek_v41 dots flint gigachat35 gigachat4 glm45 glm47
        granite_thinking_parser holo2 interns1 iquest_q1 kimi_k2 ling3 mimo minimax minimax_m2
        minicpmv nanbeige nemotron_3 nemotron_v3 olmo3 poolside_v1 qwen3 qwen3_thinking qwen4 ripple
        smollm3 step3 step3p5 step5 xing4_0 zaya
    """,
    "muse": "muse_glimmer musespark",
    "seed": "seed_oss",
    "apertus": "apertus2509",
    "hy_v3": "hy_v4 hunyuan",
    "cohere": "cohere_command3 cohere_command4",
    "harmony": "openai_gptoss gpt_oss",
    RESPONSE_TEMPLATE: "hf beam",
    NONE: "minimax_m2_append_think minimax_append_think",
}


def normalize(name: str) -> str:
    return name.strip().lower().replace("-", "_")


def _index(formats: list[str], aliases: dict[str, str]) -> dict[str, str]:
    index = {name: name for name in (*formats, *aliases)}
    return index | {alias: name for name, line in aliases.items() for alias in line.split()}


TOOL_NAMES = _index(list(TOOL_FORMATS), _TOOL_ALIASES)
REASONING_NAMES = _index(list(REASONING_FORMATS), _REASONING_ALIASES)
