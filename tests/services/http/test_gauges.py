"""What Kubernetes' inference gateways read. tests/fleet has vLLM and SGLang."""

from tests.checkpoints import SMOLLM, fetch
from tests.harness import script, wait_until
from tests.services.http.support import (
    check_gauges_follow_the_load,
    fetch_text,
    read_gauges,
    run_http,
    sent,
)
from tests.tiny_models import build_lora, build_text_model


def test_the_embedded_engine_reports_its_batch_cache_and_adapters(tmp_path):
    model = build_text_model(tmp_path / "model", max_position_embeddings=2048)
    build_lora(tmp_path / "pirate", model)
    config = tmp_path / "m.yaml"
    config.write_text(f"name: m\nparameters: {{model: {model}}}\nlora_adapter: {tmp_path}/pirate\n")
    args = "--config", str(config), "--public-metrics", "-o", "max_num_seqs:1"
    with run_http(*args, "-o", "num_speculative_tokens:0", engine="transformers") as server:
        check_gauges_follow_the_load(server)
        labels = read_gauges(server)["lora_requests_info"].labels
        assert labels == {
            "model_name": "m",
            "max_lora": "1",
            "running_lora_adapters": "pirate",
            "waiting_lora_adapters": "",
        }


def test_an_engine_that_tells_nothing_has_only_the_queue_and_other_routes_stay_shut():
    with run_http("--model", fetch(SMOLLM, weights=False), "--public-metrics") as server:
        running = {"prompt": script("on ", repeat=4000, interval=0.1), "max_tokens": 999, "n": 2}
        waiting = {"prompt": script(delay=300)}
        with sent(server, "/v1/completions", running), sent(server, "/v1/completions", waiting):
            expected = {"num_requests_running": 2, "num_requests_waiting": 1}
            wait_until(lambda: {k: v.value for k, v in read_gauges(server).items()} == expected)
        assert fetch_text(server, "/v1/models", headers={})[0] == 401


def test_metrics_need_the_token_by_default(server):
    assert fetch_text(server, "/metrics", headers={})[0] == 401
