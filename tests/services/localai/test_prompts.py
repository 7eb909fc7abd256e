"""A model whose YAML has no template, so that LocalAI sends a chat as bare text."""

import json

import pytest

from tests.checkpoints import GRANITE, SMOLVLM, fetch
from tests.harness import WEATHER, Code, chat, raw, refused, run_server, script

CALL = '<tool_call>\n{"name": "get_weather", "arguments": {"city": "Oslo"}}\n</tool_call>'
HELLO = script("Hello")


@pytest.fixture(scope="module")
def load(tmp_path_factory):
    models = tmp_path_factory.mktemp("models")
    for name, model in {"granite": GRANITE, "smolvlm": SMOLVLM}.items():
        (models / name).symlink_to(fetch(model, weights=False))
    with run_server() as server:

        def load(text="", model="granite"):
            head = f"name: m\nbackend: enginebay\nparameters: {{model: {model}}}\n"
            (models / "m.yaml").write_text(head + text)
            server.load_model(model, ModelFile=f"{models}/{model}", ModelPath=str(models))
            return server

        yield load


def is_templated(server):
    return server.predict(raw(HELLO)).prompt_tokens == server.predict(chat(HELLO)).prompt_tokens


def test_the_log_and_an_empty_answer_give_the_missing_line(load):
    server = load()
    assert "m.yaml: LocalAI sends a chat as bare text" in server.log
    assert not is_templated(server)
    with refused(Code.INVALID_ARGUMENT, "use_tokenizer_template: true"):
        server.predict(raw(script("")))


def test_a_request_with_tools_is_a_chat(load):
    fields = {"Tools": json.dumps([WEATHER]), "Grammar": 'root ::= "{}"'}
    assert load().stream(raw(script(CALL), **fields)).calls == [("get_weather", {"city": "Oslo"})]


@pytest.mark.parametrize(
    ("text", "is_chat"),
    [
        ("known_usecases: [chat]", True),
        ("known_usecases: [chat, completion]", False),
        ("known_usecases: [chat]\ntemplate: {chat: 'Q: {{.Input}}'}", False),
        ("known_usecases: [chat]\ntemplate: {use_tokenizer_template: true}", False),
        ("known_usecases: [chat]\n\tbroken", False),
    ],
)
def test_the_yaml_may_say_that_every_prompt_is_a_chat(load, text, is_chat):
    assert is_templated(load(text)) == is_chat


def test_a_text_to_tokenize_is_never_taken_for_a_chat(load):
    assert load("known_usecases: [chat]").call("TokenizeString", raw("Hello")).length == 1


def test_a_model_for_completions_may_end_at_once(load):
    assert load("known_usecases: [completion]").predict(raw(script(""))).content == " "


def test_the_log_gives_the_line_without_which_localai_hides_a_use(load):
    assert "write `known_usecases: [chat, vision]`" in load(model="smolvlm").log
