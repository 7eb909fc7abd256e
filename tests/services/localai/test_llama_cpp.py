"""A YAML that was written for llama-cpp: its options, its grammars' triggers, and ModelMetadata."""

import json

import pytest

from enginebay.common.config.resolve import resolve
from enginebay.common.constraints import Constraint
from enginebay.common.errors import NotServed
from enginebay.services.localai.config.model_yaml import read_model_yaml
from enginebay.services.localai.service.triggers import wait_for_triggers
from tests.common.constraints.support import vocabulary
from tests.gguf_files import write_llama
from tests.harness import WEATHER

USUAL = """
f16: true
mmap: false
gpu_layers: 20
flash_attention: "on"
cache_type_k: q8_0
cache_type_v: q8_0
draft_model: draft.gguf
options: [use_jinja:true, gpu, "spec_type:draft-mtp", "spec_n_max:6", "spec_p_min:0.75",
  "reasoning_format:deepseek", "parallel:64", "cache_reuse:256", "context_shift:false"]
"""
CALL = 'root ::= "{\\"name\\": \\"" [a-z]+ "\\"}"'


@pytest.fixture
def load(tmp_path):
    def load(text="", metadata=None):
        write_llama(tmp_path / "m.gguf", metadata)
        (tmp_path / "m.yaml").write_text(
            f"backend: llama-cpp\nparameters: {{model: m.gguf}}\n{text}"
        )
        return resolve(read_model_yaml(tmp_path / "m.yaml", "transformers"), "transformers")

    return load


def test_its_usual_settings_change_nothing_and_give_no_warning(load, caplog):
    assert load(USUAL) == load()
    assert not caplog.messages


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ([], ("mean", True)),
        (["pooling_type:cls", "embd_normalize:2"], ("cls", True)),
        (["embd_normalize:-1"], ("mean", False)),
    ],
)
def test_its_options_for_embeddings_apply(load, options, expected):
    pooling = load(f"options: {json.dumps(options)}", {"llama.pooling_type": 1}).checkpoint.pooling
    assert (pooling.mode, pooling.normalize) == expected


def test_reranking_asks_for_the_rank_head(load):
    with pytest.raises(NotServed, match="no classifier"):
        load("reranking: true")


@pytest.mark.parametrize("tokens", ["plain", "granite"])
@pytest.mark.parametrize("gbnf", [CALL, CALL.replace('= "', '= "<tool_call>\\n')])
def test_a_grammar_for_calls_waits_for_its_trigger(tokens, gbnf):
    constraint = wait_for_triggers(Constraint("gbnf", gbnf), ["<tool_call>"], has_tools=True)
    lark = vocabulary(tokens).compiler().compile(constraint)
    for text, is_allowed in {
        "It is sunny.": True,
        'I will look. <tool_call>\n{"name": "weather"}': True,
        "<tool_call>\nIt is sunny.": False,
    }.items():
        assert vocabulary(tokens).accepts(lark, text) == is_allowed, text


def test_a_response_format_waits_for_no_trigger():
    constraint = Constraint("gbnf", CALL)
    assert wait_for_triggers(constraint, ["<tool_call>"], has_tools=False) == constraint


def test_a_call_that_is_begun_must_be_finished():
    granite = vocabulary("granite")
    lark = granite.compiler("hermes").compile(tools=[WEATHER], finishes_calls=True)
    call = '<tool_call>\n{"name": "get_weather", "arguments": {"city": "Oslo"}}\n</tool_call>'
    assert granite.accepts(lark, call) and granite.accepts(lark, "It is sunny.")
    assert not granite.accepts(lark, "<tool_call>I am sorry.")
