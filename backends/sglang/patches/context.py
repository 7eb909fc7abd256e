# pyright: reportMissingImports=false
"""A prompt may use the whole context.

SGLang keeps a prompt six tokens short of it, so an embedding model could not take a text that was
cut to its window. That margin is for admission to the KV cache, and here it comes out of the
cache's capacity instead.
"""

from collections.abc import Callable
from typing import Any

from sglang.srt.managers import tp_worker
from sglang.srt.runtime_context import get_schedule

from .hooks import around


def install(*, generates: bool) -> None:
    @around(tp_worker, "get_request_length_limits")
    def _(
        limits: Callable[..., tuple[int, int]],
        context_len: int,
        kv_capacity: int,
        *,
        dllm_block_size: int,
        num_reserved_tokens: int,
        **kwargs: Any,
    ) -> tuple[int, int]:
        kwargs |= {"dllm_block_size": dllm_block_size, "num_reserved_tokens": num_reserved_tokens}
        total, prompt = limits(context_len, kv_capacity, **kwargs)
        margin = total - prompt + 2 * get_schedule().page_size
        total = min(context_len, kv_capacity - margin)
        return total, total - 1 - num_reserved_tokens - dllm_block_size if generates else total
