"""Compiles every Triton kernel for GPUs that need not be here, and prints what each one takes.

Triton's interpreter accepts code that its compiler does not. This is a program, since a process
that has used the interpreter cannot compile.
"""

import json
import sys
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget

from enginebay.backends.transformers.batch.sequence import Chunk, Sequence
from enginebay.backends.transformers.hf.cuda import attention
from enginebay.backends.transformers.hf.cuda import layer_kernels as layer
from enginebay.backends.transformers.hf.paged.kv_cache import KVCache, LayerSpec

HALF = torch.bfloat16
SPECS = (
    LayerSpec(32, 8, 128, 0.1, None, HALF),
    LayerSpec(8, 4, 256, 0.1, 512, HALF, softcap=50.0, sinks=torch.zeros(8)),
    LayerSpec(20, 1, 576, 0.1, None, HALF, is_latent=True),
    LayerSpec(4, 2, 8, 0.1, 16, torch.float32, is_chunked=True),
)


def launch_all():
    for spec in SPECS:
        cache = KVCache([spec], 4, 16, torch.device("cpu"))
        for size in (1, 64):
            chunk = Chunk(Sequence([], blocks=[0, 1, 2, 3]), 0, size, 1)
            query = torch.zeros(1, spec.num_heads, size, spec.head_dim, dtype=spec.dtype)
            attention.TritonAttention.for_chunks(cache, [chunk])(query, cache.layers[0])
    x, linear = torch.zeros(1, 1, 4096, dtype=HALF), torch.nn.Linear(4096, 8, dtype=HALF)
    norm = SimpleNamespace(weight=x, variance_epsilon=1e-5)
    layer.project_token(x, linear, norm=norm, is_gated=True)
    layer.project_token(x, linear, residual=x)
    layer.rotate_heads(x.view(1, 1, 32, 128), [16, 8], (norm, norm), (x, x))
    layer.gate(x)


def main(target):
    driver = {"get_current_device": lambda: 0, "get_current_stream": lambda _: 0}
    triton.runtime.driver.set_active(SimpleNamespace(**driver, get_current_target=lambda: target))
    run, shared_bytes = triton.JITFunction.run, {}

    def compile_only(kernel, *args, **kwargs):
        compiled, name = run(kernel, *args, **kwargs | {"warmup": True}), kernel.fn.__name__
        shared_bytes[name] = max(shared_bytes.get(name, 0), compiled.metadata.shared)

    triton.JITFunction.run = compile_only
    launch_all()
    json.dump(shared_bytes, sys.stdout)


if __name__ == "__main__":
    main(GPUTarget("cuda", int(sys.argv[1]), 32))
