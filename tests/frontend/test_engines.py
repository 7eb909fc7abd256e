"""A stock model's YAML moves between engines by its `backend:` alone."""

import pytest

from enginebay.services.localai.registration.installs import find_installs
from enginebay.services.localai.registration.names import STOCK_ENGINES
from tests.checkpoints import SMOLLM, reference_tokenizer
from tests.harness import wait_until_gone

QUESTION = "Name three colours."
# Written for stock vLLM, with settings in the spellings of two engines.
KEYS = {
    "dtype": "float32",
    "max_model_len": 1024,
    "options": ["--enable-prefix-caching"],
    "engine_args": {"max_running_requests": 4, "max_num_batched_tokens": 1024},
}


@pytest.fixture(scope="module")
def localai(site):
    site.register("--replace-stock")
    for engine in STOCK_ENGINES:
        site.add_model(f"on-{engine}", engine, SMOLLM, **KEYS)
    with site.run() as localai:
        yield localai


@pytest.fixture(scope="module")
def reference(site):
    """What transformers' own `generate` answers, and the length of its prompt."""
    from transformers import AutoModelForCausalLM

    folder = site.models / site.link(SMOLLM)
    tokenizer = reference_tokenizer(folder)
    model = AutoModelForCausalLM.from_pretrained(folder, dtype="float32")
    messages = [{"role": "user", "content": QUESTION}]
    inputs = tokenizer.apply_chat_template(
        messages, add_generation_prompt=True, return_tensors="pt"
    )
    length = inputs["input_ids"].shape[1]
    answer = model.generate(**inputs, do_sample=False, max_new_tokens=16)[0, length:]
    return tokenizer.decode(answer, skip_special_tokens=True), (length, len(answer))


def require(engine):
    if engine not in find_installs():
        pytest.skip(f"{engine} is not installed")


@pytest.mark.parametrize("backend", STOCK_ENGINES)
def test_the_same_greedy_answer_and_no_process_left(localai, reference, backend):
    require(backend)
    for stream in (False, True):
        turn = localai.chat(f"on-{backend}", QUESTION, stream=stream, max_tokens=16)
        assert (turn.content, turn.usage) == reference
    processes = localai.backend_processes()
    assert f"/.venvs/{backend}/" in " ".join(processes[0].cmdline())
    localai.post_text("/backend/shutdown", model=f"on-{backend}")
    wait_until_gone(processes, timeout=30)


def test_the_vllm_worker_command_reaches_vllm(site):
    require("vllm")
    site.register("--replace-stock")
    ranks = ["--data-parallel-size=2", "--data-parallel-size-local=1", "--start-rank=1"]
    head = ["--master-addr=127.0.0.1", "--master-port=1"]
    # vLLM names the arguments that it does not know, before it loads or connects to anything.
    arguments = site.link(SMOLLM), *ranks, *head, "--vllm-arg=--nope"
    result = site.command("p2p-worker", "vllm", *arguments)
    assert "unrecognized arguments: --nope\n" in result.stdout + result.stderr
