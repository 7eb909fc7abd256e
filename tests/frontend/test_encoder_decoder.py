"""flan-t5-small behind LocalAI, on the embedded engine."""

import openai
import pytest

from enginebay.services.localai.registration.backends_dir import BackendsDir
from enginebay.services.localai.registration.names import own_name
from tests.checkpoints import FLAN_T5
from tests.frontend.routes import ROUTES
from tests.harness import ROOT, RUN_SH, wait_until_gone

TRANSLATE = "translate English to German: The house is wonderful."
GERMAN = "Das Haus ist schön."

both_ways = pytest.mark.parametrize("stream", [False, True], ids=["unary", "stream"])


@pytest.fixture(scope="module")
def localai(site, engine):
    if engine != "transformers":
        pytest.skip("only the embedded engine serves encoder-decoder models")
    BackendsDir(site.backends).add(own_name(engine), [RUN_SH, "--engine", engine], ROOT)
    site.add_model("typed", own_name(engine), FLAN_T5, type="AutoModelForSeq2SeqLM")
    site.add_model("bare", own_name(engine), FLAN_T5, template={})
    with site.run() as localai:
        yield localai
        processes = localai.backend_processes()
    wait_until_gone(processes)


@both_ways
@pytest.mark.parametrize("route", ROUTES)
def test_every_chat_route(localai, route, stream):
    turn = route(localai, "typed", TRANSLATE, stream, max_tokens=20)
    assert (turn.content, turn.usage[1]) == (GERMAN, 6)


def test_stop_strings_and_grammars(localai):
    assert localai.chat("typed", TRANSLATE, stop=[" ist"]).content == "Das Haus"
    grammar = {"grammar": 'root ::= "good" | "bad"'}
    assert localai.chat("typed", "Review: awful. Good or bad?", extra_body=grammar).content == "bad"
    with pytest.raises(openai.APIError, match="vocabulary cannot spell"):
        localai.chat("typed", TRANSLATE, extra_body={"grammar": 'root ::= "{}"'})


def test_a_model_with_no_type_and_no_template(localai):
    assert localai.chat("bare", TRANSLATE).content == GERMAN
    assert (
        localai.openai.completions.create(model="bare", prompt=TRANSLATE).choices[0].text == GERMAN
    )
