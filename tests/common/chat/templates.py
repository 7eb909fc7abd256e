"""The templates under test: small ones with the limits of real ones, and the real ones if present.

Real templates belong to the models' makers. ENGINEBAY_TEST_TEMPLATES names a folder of them.
"""

import os
from functools import cache
from pathlib import Path

from enginebay.common.chat.template import ChatTemplate

TOKENS = {"bos_token": "<s>", "eos_token": "</s>"}
FOLDER = os.environ.get("ENGINEBAY_TEST_TEMPLATES")
REAL = (
    {p.stem: p.read_text("utf-8") for p in sorted(Path(FOLDER).glob("*.jinja"))} if FOLDER else {}
)

TOOLS_AS_JSON = "{% if tools %}{{ tools | tojson }}{% endif %}"
CALL_AS_JSON = '{"name": "{{ c.function.name }}", "arguments": {{ c.function.arguments | tojson }}}'
HERMES_CALLS = "{% for c in m.tool_calls %}<tool_call>" + CALL_AS_JSON + "</tool_call>{% endfor %}"


def turns(body="{{ m.content }}" + HERMES_CALLS, *, before=TOOLS_AS_JSON, refuse="false"):
    """A template that writes `body` for each message `m`, and raises if `refuse` holds for one."""
    return (
        before + "{% for m in messages %}{% if " + refuse + " %}{{ raise_exception('refused') }}"
        "{% endif %}<|{{ m.role }}|>" + body + "<|end|>{% endfor %}"
        "{% if add_generation_prompt %}<|assistant|>{% endif %}"
    )


NARROW = {
    "no_tool_markup": turns("{{ m.content }}", before=""),
    "user_and_assistant_in_turn": turns(
        "{{ m.content }}", before="", refuse="m.role != loop.cycle('user', 'assistant')"
    ),
    "alternates_around_calls": turns(
        before=TOOLS_AS_JSON + "{% for m in messages if m.role in ('user', 'assistant') "
        "and not m.tool_calls %}{% if m.role != loop.cycle('user', 'assistant') %}"
        "{{ raise_exception('alternate') }}{% endif %}{% endfor %}"
    ),
    "refuses_two_calls": turns(refuse="m.tool_calls and m.tool_calls | length > 1"),
    "drops_the_second_call": turns(
        "{{ m.content }}" + HERMES_CALLS.replace("m.tool_calls", "(m.tool_calls or [])[:1]")
    ),
    "drops_text_beside_calls": turns(
        "{% if not m.tool_calls %}{{ m.content }}{% endif %}" + HERMES_CALLS
    ),
    "drops_results": turns("{% if m.role != 'tool' %}{{ m.content }}{% endif %}" + HERMES_CALLS),
    "keeps_one_system_message": turns(
        "{% if loop.first or m.role != 'system' %}{{ m.content }}{% endif %}" + HERMES_CALLS
    ),
    "needs_descriptions": turns(
        before="{% for t in tools %}{{ t.function.name + ': ' + t.function.description }}"
        "{% for k, p in t.function.parameters.properties.items() %}"
        "{{ k + ' ' + p.type + ' ' + p.description }}{% endfor %}{% endfor %}"
    ),
    "needs_reasoning": turns(refuse="m.role == 'assistant' and m.reasoning_content is undefined"),
    "calls_but_no_tools": turns(
        "{{ m.content }}{% if m.tool_calls %}<｜tool▁calls▁begin｜>{% for c in m.tool_calls %}"
        "<｜tool▁call▁begin｜>{{ c.function.name }}<｜tool▁sep｜>{{ '' + c.function.arguments }}"
        "<｜tool▁call▁end｜>{% endfor %}<｜tool▁calls▁end｜>{% endif %}",
        before="",
    ),
    "tools_but_no_calls": turns("{{ m.content }}", before="List of tools: " + TOOLS_AS_JSON),
    "tools_in_the_system_message": turns(
        "{{ m.content }}{% if m.tools %}<|tool|>{{ m.tools }}<|/tool|>{% endif %}", before=""
    ),
}
SOURCES = NARROW | REAL


@cache
def template(name):
    return ChatTemplate(SOURCES[name], TOKENS)
