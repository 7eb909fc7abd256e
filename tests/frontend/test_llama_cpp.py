"""`register --replace-llama-cpp`, with entries as LocalAI's gallery writes them."""

import os
import shlex
import sys
from pathlib import Path

import pytest
import yaml

from enginebay.services.localai.registration.backends_dir import BackendsDir
from tests.checkpoints import GRANITE
from tests.frontend.frontend import Site
from tests.frontend.routes import ROUTES
from tests.gguf_files import byte_vocabulary, write_gguf, write_llama
from tests.harness import ROOT, RUN_SH, WEATHER, script
from tests.services.cli.test_register import add_stock, contents

GRANITE_GGUF = os.environ.get("LOCALAI_GRANITE_GGUF")
STAND_IN = Path(__file__).parent.parent / "services/localai/stand_in.py"
FORECAST = "What is the weather in Oslo?"
TOKENIZER_TEMPLATE = {
    "known_usecases": ["chat"],
    "function": {"automatic_tool_parsing_fallback": True, "grammar": {"disable": True}},
    "options": ["use_jinja:true", "spec_type:draft-mtp", "spec_n_max:6"],
    "template": {"use_tokenizer_template": True},
}
TURN = "<|start_of_role|>%s<|end_of_role|>"
GO_TEMPLATE = {
    **{"context_size": 8192, "f16": True, "mmap": True, "stopwords": ["<|end_of_text|>"]},
    "template": {
        "chat_message": TURN % "{{.RoleName}}" + "{{.Content}}<|end_of_text|>",
        "chat": "{{.Input}}\n" + TURN % "assistant",
        "function": TURN % "system"
        + "You have these tools:\n<tools>{{range .Functions}}\n{{toJson .}}{{end}}\n</tools>\n"
        + 'To call one, write <tool_call>\n{"name": NAME, "arguments": ARGUMENTS}\n</tool_call>'
        + "<|end_of_text|>\n{{.Input}}\n"
        + TURN % "assistant",
    },
}
TRIGGERS = {"disable_no_action": True, "grammar": {"triggers": [{"word": "<tool_call>"}]}}


def add_entry(site, name, model, **keys):
    parameters = {"model": model, "temperature": 0, "max_tokens": 60}
    config = {"name": name, "backend": "llama-cpp", "parameters": parameters} | keys
    (site.models / f"{name}.yaml").write_text(yaml.safe_dump(config))


@pytest.mark.skipif(not GRANITE_GGUF, reason="LOCALAI_GRANITE_GGUF is not set")
class TestGranite:
    @pytest.fixture(scope="class")
    @staticmethod
    def localai(site):
        meta = {"name": "llama-cpp", "meta_backend_for": "cpu-llama-cpp"}
        add_stock(site.backends, {"llama-cpp": meta, "cpu-llama-cpp": {"alias": "llama-cpp"}})
        run_sh = site.backends / "cpu-llama-cpp/run.sh"
        run_sh.write_text(f'#!/bin/sh\nexec {shlex.join([sys.executable, str(STAND_IN)])} "$@"')
        run_sh.chmod(0o755)
        site.env["STAND_IN_EVENTS"] = str(site.path / "events")
        (site.models / "granite.gguf").symlink_to(GRANITE_GGUF)
        write_gguf(site.models / "rwkv.gguf", "rwkv7")
        add_entry(site, "jinja", "granite.gguf", **TOKENIZER_TEMPLATE)
        add_entry(site, "bare", "granite.gguf", backend="")
        add_entry(site, "go", "granite.gguf", **GO_TEMPLATE)
        add_entry(site, "triggered", "granite.gguf", **GO_TEMPLATE, function=TRIGGERS)
        add_entry(site, "rwkv", "rwkv.gguf", **GO_TEMPLATE)
        before = contents(site.backends)
        site.register("--replace-llama-cpp")
        with site.run() as localai:
            yield localai
        site.register("--undo")
        assert contents(site.backends) == before

    @pytest.mark.parametrize("model", ["jinja", "bare", "go"])
    def test_an_unchanged_entry_streams_a_tool_call_and_chats(self, localai, model):
        turn = localai.chat(model, FORECAST, stream=True, tools=[WEATHER])
        assert turn.calls == [("get_weather", {"city": "Oslo"})]
        assert "Paris" in localai.chat(model, "What is the capital of France?").content
        assert "WARNING" not in localai.log

    def test_with_a_trigger_word_the_model_may_answer_in_words(self, localai):
        turn = localai.chat("triggered", "Say hello.", stream=True, tools=[WEATHER])
        assert (turn.calls, "hello" in turn.content.lower()) == ([], True)

    def test_a_file_that_is_not_served_is_handed_over(self, localai):
        reply = localai.post("/v1/completions", model="rwkv", prompt="echo")
        assert reply["choices"][0]["text"] == "echo"  # The stand-in returns the request's bytes.
        assert "the architecture 'rwkv7', so rwkv.gguf goes to" in localai.log


class TestThinking:
    """The scripted engine, on a file whose template leaves a thought open."""

    @pytest.fixture(scope="class")
    @staticmethod
    def localai(site):
        site = Site(site.path / "thinking")
        BackendsDir(site.backends).add("llama-cpp", [RUN_SH, "--engine", "scripted"], ROOT)
        template = byte_vocabulary()["tokenizer.chat_template"]
        template += "<think>\n{% if enable_thinking is false %}\n</think>\n\n{% endif %}"
        write_llama(site.models / "m.gguf", {"tokenizer.chat_template": template})
        # The scripted engine reads only a tokenizer.json.
        options = [f"tokenizer:{site.link(GRANITE, weights=False)}", f"chat_template:{template}"]
        add_entry(site, "m", "m.gguf", options=options)
        with site.run() as localai:
            yield localai

    @pytest.mark.parametrize("stream", [False, True])
    def test_reasoning_is_split_and_listed(self, localai, stream):
        turn = localai.chat("m", script("Hm.</think>Yes."), stream=stream)
        assert (turn.reasoning.strip(), turn.content) == ("Hm.", "Yes.")
        assert localai.capabilities()["m"] & {"thinking", "vision"} == {"thinking"}

    @pytest.mark.parametrize("stream", [False, True])
    def test_with_thinking_off_the_answer_is_not_taken_for_reasoning(self, localai, stream):
        turn = localai.chat(
            "m", script("Yes."), stream=stream, metadata={"enable_thinking": "false"}
        )
        assert (turn.reasoning, turn.content) == ("", "Yes.")

    @pytest.mark.parametrize("stream", [False, True])
    @pytest.mark.parametrize("route", ROUTES)
    def test_every_route_gives_the_answer(self, localai, route, stream):
        assert route(localai, "m", script("Hm.</think>Yes."), stream).content == "Yes."
