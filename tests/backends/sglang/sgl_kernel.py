"""For tests only: stands in for SGLang's compiled kernels, whose CPU build needs AVX-512 and AMX.

SGLang imports the kernels everywhere but falls back to PyTorch on such a CPU. The exception is the
hash behind seeded sampling, so seeded text here differs from a real build's.
"""

import functools

import torch

_library = torch.library.Library("sgl_kernel", "FRAGMENT")

# Looked up when the Qwen models are imported, and never called.
for _name in (
    "fused_sigmoid_mul_cpu",
    "fused_qk_gemma_rmsnorm_cpu",
    "fused_qk_gemma_rmsnorm_with_gate_cpu",
    "fused_qkvzba_split_reshape_cat_contiguous_cpu",
):
    _library.define(f"{_name}(Tensor x) -> Tensor")


def _mix(x):
    for _ in range(2):
        x = ((x ^ (x >> 16)) * 0x45D9F3B) & 0xFFFFFFFF
    return x ^ (x >> 16)


def _hash(seeds, positions, columns):
    """A uniform uint32 for each row and column."""
    seeds = seeds.to(torch.int64)
    rows = _mix(_mix(seeds & 0xFFFFFFFF) ^ ((seeds >> 32) & 0xFFFFFFFF))
    rows = _mix(rows ^ positions.to(torch.int64))
    return _mix(rows[:, None] ^ _mix(columns.to(torch.int64))[None, :]).to(torch.uint32)


_library.define("murmur_hash32_cpu(Tensor seeds, Tensor positions, Tensor columns) -> Tensor")
_library.impl("murmur_hash32_cpu", _hash, "CPU")


def _unpinned(create):
    @functools.wraps(create)
    def create_unpinned(*args, pin_memory=False, **kwargs):
        return create(*args, **kwargs)

    return create_unpinned


# SGLang's LoRA code pins host memory, which needs a GPU driver.
torch.Tensor.pin_memory = lambda tensor, *args, **kwargs: tensor
torch.tensor, torch.zeros, torch.empty = map(_unpinned, (torch.tensor, torch.zeros, torch.empty))


def __getattr__(name):
    if name.startswith("__"):
        raise AttributeError(name)

    def missing_kernel(*args, **kwargs):
        raise NotImplementedError(f"the test stand-in for sgl_kernel has no {name}")

    return missing_kernel
