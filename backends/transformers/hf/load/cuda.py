"""What a load does only on CUDA: measure a step, try the Triton kernels, and capture graphs."""

import logging
from collections.abc import Callable

import torch
from transformers import PreTrainedModel

from .....common.engine import Sampling
from .....common.errors import LoadError
from ...batch.sequence import Chunk, Sequence
from ...loop.capacity import Capacity, GpuMemory
from ..media.processor import modalities
from ..paged.fused_layer import FusedLayer
from ..paged.layout import Layout
from ..paged.runner import AttentionKernel, PagedRunner
from ..runner import TorchRunner
from .probe import Probe

log = logging.getLogger(__name__)

MEASURED_ROWS = 64
"""Of logits, in the step that is measured. A larger batch that lacks memory is sampled by row."""
ENCODER_SHARE = 0.08
"""Of a GPU's memory, left for media encoders, which the measured step does not run."""


def run_step(runner: TorchRunner, num_tokens: int) -> None:
    """Read a prompt and sample. All of its keys go to the first block, which must be free."""
    num_rows, sampling = min(num_tokens, MEASURED_ROWS), Sampling(temperature=1.0, top_p=0.9)
    sequence = Sequence([0] * num_tokens, sampling, blocks=[0] * num_tokens, next_state=0)
    (rows,) = runner.run([Chunk(sequence, 0, num_tokens, num_rows)])
    runner.sampler.sample(list(rows), [sequence] * num_rows)


def measure_gpu(model: PreTrainedModel, run: Callable[[], object]) -> GpuMemory:
    device = model.device
    torch.cuda.reset_peak_memory_stats(device)
    try:
        run()
    except torch.OutOfMemoryError as error:
        raise LoadError(
            f"the weights fit on {device}, but one step does not; lower max_num_batched_tokens, "
            "or use a smaller model or quantization"
        ) from error
    weights = torch.cuda.memory_allocated(device)
    step = torch.cuda.max_memory_allocated(device) - weights
    torch.cuda.empty_cache()
    free, total = torch.cuda.mem_get_info(device)
    if modalities(model):
        step = max(step, min(round(total * ENCODER_SHARE), free // 2))
    return GpuMemory(total=total, free=free, weights=weights, step=step)


def triton_kernels(
    probe: Probe, layout: Layout, model: PreTrainedModel
) -> tuple[AttentionKernel, type[FusedLayer]] | None:
    """Triton's attention and fused layer, if that attention gives the model's own logits here."""
    try:
        from ..cuda.attention import TritonAttention, longest_chunk
        from ..cuda.layer import TritonLayer

        max_tokens = longest_chunk(model.device, model.dtype)
        if probe.agrees(layout, kernel := AttentionKernel(TritonAttention.for_chunks, max_tokens)):
            return kernel, TritonLayer
        reason = "they change the logits"
    except Exception as error:  # Triton may be absent, or lack a compiler or support for this GPU.
        reason = repr(error)
    log.warning("running without the Triton kernels or CUDA graphs, which is slower: %s", reason)
    return None


def warm_up(runner: PagedRunner, capacity: Capacity, *, has_graphs: bool) -> PagedRunner:
    """Have Triton compile a short and a long chunk's kernels now, and not during a request.

    Returns the runner to serve with.
    """
    from ..cuda.graphs import CudaCapture, GraphedRunner

    for num_tokens in (2, MEASURED_ROWS):
        run_step(runner, min(num_tokens, capacity.context_length))
    if not has_graphs:
        return runner
    return GraphedRunner(runner, CudaCapture(), capacity.max_num_seqs, capacity.context_length)
