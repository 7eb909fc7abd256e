"""How LocalAI finds, starts and stops the backend."""

import json
import os
import signal

import openai
import pytest

from tests.checkpoints import SMOLLM
from tests.harness import is_running, script, wait_until, wait_until_gone


@pytest.fixture(scope="module", autouse=True)
def models(site):
    site.register_scripted()
    for name in ("first", "second"):
        site.add_model(name, "scripted", SMOLLM)
    site.add_model("misspelt", "scripted", SMOLLM, engine_args={"max_num_seq": 4})


@pytest.fixture(scope="module")
def localai(site):
    with site.run() as localai:
        yield localai


def start(localai, model):
    assert localai.chat(model, script("Here.")).content == "Here."
    processes = localai.backend_processes()
    assert len(processes) >= 2  # The front and the engine.
    return processes


def test_eviction_and_shutdown_leave_no_process(localai):
    evicted = start(localai, "first")
    stopped = start(localai, "second")
    assert not any(map(is_running, evicted))
    localai.post_text("/backend/shutdown", model="second")
    wait_until_gone(stopped)


def test_a_failed_load_names_its_cause_and_leaves_no_process(localai):
    with pytest.raises(openai.APIError, match="did you mean 'max_num_seqs'"):
        localai.chat("misspelt", "Hello")
    wait_until(lambda: not localai.backend_processes())


def test_a_crashed_engine_is_an_error_and_then_restarted(localai):
    start(localai, "first")
    with pytest.raises(openai.APIError):
        localai.chat("first", script("So far", fault="crash"), stream=True)
    start(localai, "first")


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL], ids=lambda n: n.name)
def test_the_end_of_localai_leaves_no_process(site, number):
    with site.run() as localai:
        processes = start(localai, "first")
        os.kill(localai.process.pid, number)
        wait_until_gone(processes, timeout=30)


def test_localai_prefers_us_after_replace_stock_and_the_stock_backend_after_undo(site):
    stock = site.backends / "cpu-transformers"
    meta = site.backends / "transformers"
    for folder, fields in ((stock, {"alias": meta.name}), (meta, {"meta_backend_for": stock.name})):
        folder.mkdir()
        (folder / "metadata.json").write_text(json.dumps({"name": folder.name, **fields}))
    (stock / "run.sh").touch()

    def run_files():
        with site.run() as localai:
            lines = [line for line in localai.log.splitlines() if "Registering backend" in line]
        return {line.split('"')[1]: line.split('"')[3] for line in lines}

    before = run_files()
    assert before["transformers"] == str(stock / "run.sh")
    site.register("--replace-stock")
    replaced = run_files()
    assert replaced["transformers"] == str(meta / "run.sh")
    assert "enginebay" in replaced
    assert not any(".enginebay" in path for path in replaced.values())
    site.register("--undo")
    site.register_scripted()
    assert run_files() == before
