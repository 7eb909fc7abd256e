"""Our Jinja environment renders what transformers' renders, and refuses what it refuses."""

import re

import pytest
from jinja2 import TemplateError
from transformers.utils.chat_template_utils import _compile_jinja_template

from enginebay.common.chat.sandbox import GLOBAL_NAMES, compile_template
from tests.common.chat.templates import REAL
from tests.harness import WEATHER

CONTEXT = {
    "messages": [{"role": "user", "content": "<b>é</b>"}, {"role": "assistant", "content": "Hi"}],
    "tools": [WEATHER],
    "bos_token": "<s>",
    "eos_token": "</s>",
    "add_generation_prompt": True,
}
SOURCES = [
    "  {% for m in messages %}\n  {{ m.content }}\n  {% break %}\n  {% endfor %}\nend\n",
    "{{ messages | tojson }}{{ tools | tojson(indent=2, sort_keys=true) }}",
    "{{ messages | tojson(true, separators=(',', ':')) }}",
    "{% set a = 1 %}{% generation %}\n{% set a = 2 %}{{ a }}{% endgeneration %}{{ a }}",
    "{% set n = namespace({'a': 1}, self=2) %}{% set n.b = 3 %}{{ n.a }}{{ n.self }}{{ n.b }}",
    "{{ dict(a=1) }}{{ dict.fromkeys('ab') }}{{ strftime_now('%Y') }}{{ missing }}",
]
REFUSED = [
    "{{ raise_exception('no') }}",
    "{{ messages.append(1) }}",
    "{{ messages.__class__.__mro__ }}",
    "{{ namespace(__html__=1) }}",
    "{% set n = namespace() %}{% set n._a = 1 %}",
    "{{ dict.mro() }}",
]


@pytest.mark.parametrize("source", SOURCES)
def test_both_environments_render_alike(source):
    ours, theirs = compile_template(source), _compile_jinja_template(source)
    assert ours.render(CONTEXT) == theirs.render(CONTEXT)


@pytest.mark.parametrize("name", REAL)
def test_a_real_template_renders_or_fails_alike(name):
    def outcome(compile):
        try:
            return re.sub(r"\d\d:\d\d(:\d\d)?", "", compile(REAL[name]).render(CONTEXT))
        except (TemplateError, TypeError) as error:
            return repr(error)

    assert outcome(compile_template) == outcome(_compile_jinja_template)


@pytest.mark.parametrize("source", REFUSED)
@pytest.mark.parametrize("compile", [compile_template, _compile_jinja_template])
def test_both_environments_refuse_alike(compile, source):
    with pytest.raises(TemplateError):
        compile(source).render(CONTEXT)


def test_both_environments_offer_the_same_names():
    theirs = _compile_jinja_template("").environment
    assert theirs.globals.keys() == GLOBAL_NAMES
    assert theirs.filters.keys() == compile_template("").environment.filters.keys()
