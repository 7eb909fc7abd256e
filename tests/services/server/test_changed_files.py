"""A model whose files change while it is served never answers from a mix of old and new."""

import json
import shutil
from pathlib import Path

import pytest
from transformers import AutoTokenizer

from tests.backends.transformers.helpers import greedy, reference_model
from tests.harness import Code, raw, refused, run_server, script, wait_until
from tests.tiny_models import build_text_model


def rename_over(source, target):
    shutil.copy(source, target.with_name("draft")).replace(target)


def token_ids(server):
    return list(server.call("TokenizeString", raw("abc")).tokens)


@pytest.fixture(scope="module")
def releases(tmp_path_factory):
    """Two checkpoints whose files have the same sizes, and whose weights and token ids differ."""
    old = Path(build_text_model(tmp_path_factory.mktemp("old")))
    new = Path(build_text_model(tmp_path_factory.mktemp("new"), initializer_range=0.4))
    tokenizer = json.loads((new / "tokenizer.json").read_text())
    tokenizer["model"]["vocab"] = {k: 255 - id for k, id in tokenizer["model"]["vocab"].items()}
    (new / "tokenizer.json").write_text(json.dumps(tokenizer))
    return old, new


@pytest.fixture
def folder(releases, tmp_path):
    return shutil.copytree(releases[0], tmp_path / "model")


def test_renamed_files_are_served_from_the_next_restart_and_not_before(releases, folder):
    with run_server("--model", str(folder)) as server:
        old_ids, hello = token_ids(server), raw(script("Hello"))
        assert server.predict(hello).message == "Hello"
        for name in ("model.safetensors", "tokenizer.json"):
            rename_over(releases[1] / name, folder / name)
        assert (server.predict(hello).message, token_ids(server)) == ("Hello", old_ids)
        server.engine_process().kill()
        wait_until(lambda: "changed on disk" in server.log)
        assert server.predict(hello).message == "Hello"
        assert token_ids(server) == [255 - id for id in old_ids]


@pytest.mark.long
def test_load_model_takes_up_changed_files(releases, folder):
    with run_server() as server:
        server.load_model(str(folder))
        old_ids = token_ids(server)
        rename_over(releases[1] / "tokenizer.json", folder / "tokenizer.json")
        server.load_model(str(folder))
        assert token_ids(server) == [255 - id for id in old_ids]


def test_overwritten_weights_end_a_stream(releases, folder):
    with run_server("--model", str(folder)) as server:
        stream = server.call("PredictStream", raw(script("ab", repeat=200, interval=0.2)))
        next(stream)
        shutil.copy(releases[1] / "model.safetensors", folder)
        with refused(Code.UNAVAILABLE, "model.safetensors changed"):
            list(stream)
        assert server.call("Health").message == b"OK"
        assert server.predict(raw(script("Hello"))).message == "Hello"


def answer(server):
    request = raw("Once upon", Tokens=12, IgnoreEOS=True, Logprobs=1)
    return [entry["id"] for entry in server.predict(request).logprobs]


def answer_of(release):
    prompt = AutoTokenizer.from_pretrained(release).encode("Once upon")
    return greedy(reference_model(release), prompt)


@pytest.mark.long
def test_the_embedded_engine_mixes_no_renamed_files_into_a_grammar(releases, folder):
    old, new = releases
    with run_server("--model", str(folder), engine="transformers") as server:
        assert answer(server) == answer_of(old)
        for name in ("model.safetensors", "tokenizer.json"):
            rename_over(new / name, folder / name)
        assert answer(server) == answer_of(old)
        with refused(Code.UNAVAILABLE, "changed on disk"):
            server.predict(raw("Once upon", Tokens=9, Grammar='root ::= "abc"'))
        assert answer(server) == answer_of(new)


@pytest.mark.long
def test_the_embedded_engine_reloads_overwritten_files_whole(releases, folder):
    with run_server("--model", str(folder), engine="transformers") as server:
        assert answer(server) == answer_of(releases[0])
        shutil.copytree(releases[1], folder, dirs_exist_ok=True)
        assert answer(server) == answer_of(releases[1])
