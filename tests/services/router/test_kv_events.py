"""`SubscribeKvEvents` on the embedded engine. tests/fleet has the other engines, and smg."""

import random

from tests.checkpoints import SMOLLM, fetch
from tests.harness import Code, refused, run_server
from tests.services.router.support import CacheWatcher, check_events_follow_the_cache
from tests.tiny_models import build_text_model


def test_events_follow_the_cache(tmp_path):
    model, draw = build_text_model(tmp_path, max_position_embeddings=512), random.Random(0)
    args = "-o", "block_size:24", "-o", f"kv_cache_memory_bytes:{1 << 20}"
    with run_server("--model", str(model), "--router", *args, engine="transformers") as server:
        check_events_follow_the_cache(server, lambda: draw.choices(range(10, 200), k=300))


def test_a_worker_with_no_events_tells_smg_to_stop_asking():
    with (
        run_server("--model", fetch(SMOLLM, weights=False), "--router") as server,
        refused(Code.UNIMPLEMENTED, "no KV cache events", "prefix cache"),
    ):
        CacheWatcher(server).read_until(lambda: False)


def test_without_the_router_no_token_ids_can_be_read(tmp_path):
    with (
        run_server("--model", str(build_text_model(tmp_path)), engine="transformers") as server,
        refused(Code.UNIMPLEMENTED),
    ):
        CacheWatcher(server).read_until(lambda: False)
