"""Loads a decoder for the compiled step, without importing torch or transformers."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import cache, partial
from pathlib import Path

import msgspec

from ....common.cache import cache_key, read_entry, write_entry
from ....common.config.rope import has_dynamic_rope
from ....common.config.schema import ModelConfig, Settings, Task
from ....common.errors import LoadError
from ....common.gguf.header import read_header
from ...shared.lora import NeedsPeft, read_loras, read_peft_config
from ..batch.media import LONGEST_SPAN
from ..loop.arguments import Arguments, warn_unused
from ..loop.capacity import Capacity, host_budget, plan_capacity
from ..loop.cores import count_threads
from ..weights.lora import arrange_loras, check_applied
from ..weights.module import Module
from ..weights.safetensors import map_tensors, safetensors_files
from ..weights.store import QUANTIZATIONS, Store
from ..weights.tensor import Format, Unavailable
from .gguf import describe, open_gguf
from .library import Kernels, library_path, supported_variants
from .models import ENCODERS, FAMILIES, WRAPPERS, Description, read_description
from .ops import Graph
from .program import PAGE, Memory, Program, cache_spec
from .runner import CompiledRunner
from .trial import measure_energy

log = logging.getLogger(__name__)

NARROWINGS = {"float16": Format.F16, "bfloat16": Format.BF16}
Verdict = Description | str
"""A checkpoint's description, or why the step cannot run it."""
Verify = Callable[[Path, Kernels, Task], Verdict]
"""It raises `Unavailable` for a failure that may pass, which is no verdict."""


def choose_variant(arguments: Arguments) -> str:
    """The instruction set to use. Raises `Unavailable` if the kernels are off or cannot run."""
    wanted = "auto" if arguments.cpu_kernels is True else arguments.cpu_kernels or "off"
    if wanted == "off":
        raise Unavailable("cpu_kernels is off")
    supported = supported_variants()
    if wanted not in ("auto", *supported):
        raise LoadError(
            f"cpu_kernels is {wanted!r}; on this machine choose from "
            f"{', '.join(['auto', *supported, 'off'])}"
        )
    return supported[0] if wanted == "auto" else wanted


def check_eligible(config: ModelConfig) -> None:
    """Raise `Unavailable` for the reasons that the configuration alone gives."""
    hf_config, quantization = config.checkpoint.hf_config, config.settings.quantization
    if (model_type := hf_config.get("model_type")) in WRAPPERS:
        model_type = (hf_config.get("text_config") or {}).get("model_type", WRAPPERS[model_type])
        model_type = WRAPPERS.get(model_type, model_type)  # Some repeat the wrapper's type.
    encoders = () if config.checkpoint.task == "generate" else ENCODERS
    if model_type not in (*FAMILIES, *encoders):
        raise Unavailable(f"the compiled step does not cover {model_type} models")
    if has_dynamic_rope(config.checkpoint):
        raise Unavailable("its context passes the window in which dynamic RoPE is constant")
    with _as_unavailable():
        for adapter in config.adapters:
            read_peft_config(adapter)
    if (stored := hf_config.get("quantization_config")) and stored.get("quant_method") != "mxfp4":
        raise Unavailable("its checkpoint is quantized")
    if quantization not in (None, *QUANTIZATIONS):
        raise Unavailable(f"quantization is {quantization}")
    if config.settings.trust_remote_code and "auto_map" in hf_config:
        raise Unavailable("trust_remote_code selects the checkpoint's own code")


def load_compiled(
    config: ModelConfig, arguments: Arguments, verify: Verify
) -> tuple[CompiledRunner, Capacity]:
    """Raises `Unavailable` if the model must run on torch."""
    check_eligible(config)
    settings = config.settings
    kernels = Kernels(choose_variant(arguments), count_threads(settings.threads))
    with _as_unavailable():
        loras = arrange_loras(adapters := read_loras(config))
    with open_checkpoint(config, kernels, verify, "generate") as (description, checkpoint, key):
        decoder, store = read_description(description), new_store(kernels, settings, key)
        store.calibrate = cache(partial(measure_energy, decoder, checkpoint, kernels))
        decoder.build(graph := Graph(store, kernels.library), replace(checkpoint, loras=loras))
    check_applied(loras, graph.num_adapted)

    dtype = settings.dtype or stored_dtype(store)
    cache_format = Format.F32 if dtype == "float32" else Format.F16
    budget, spec = host_budget(config, arguments), cache_spec(graph, cache_format)
    if config.checkpoint.projector or config.checkpoint.hf_config["model_type"] in WRAPPERS:
        spec = replace(spec, longest_span=LONGEST_SPAN)
    capacity = plan_capacity(config, _with_whole_pages(arguments), budget, spec)
    counts = capacity.num_blocks, capacity.num_window_blocks, capacity.num_states
    try:
        program = Program(graph, kernels, Memory(cache_format, capacity.block_size, *counts))
    except (OSError, OverflowError) as error:
        raise capacity.too_large_for("cpu") from error
    warn_unused(settings, "cpu")
    formats = " and ".join(format.name for format, _ in graph.store.num_bytes.most_common())
    log.info(
        "the model runs on the compiled step: %s kernels, %d threads, %s weights, an %s KV cache",
        *(kernels.variant, kernels.num_threads, formats, cache_format.name),
    )
    return CompiledRunner(program, dtype, decoder.rope_switch, frozenset(adapters)), capacity


@contextmanager
def open_checkpoint(
    config: ModelConfig, kernels: Kernels, verify: Verify, task: Task
) -> Iterator[tuple[Description, Module, str]]:
    """The model's description, checked for that task, its tensors and their key in the cache."""
    path, hf_config = Path(config.checkpoint.path), config.checkpoint.hf_config
    files = read_header(path).files if config.checkpoint.is_gguf else safetensors_files(path)
    key = cache_key("compiled", [*files, *own_code(kernels)], hf_config)
    if config.checkpoint.is_gguf:
        with open_gguf(config) as checkpoint:
            yield describe(hf_config, config.checkpoint.projector), checkpoint, key
    else:
        description = _find_description(f"{key}-{task}", partial(verify, path, kernels, task))
        yield description, Module.of(map_tensors(files)), key


def new_store(kernels: Kernels, settings: Settings, key: str) -> Store:
    by_default = settings.dtype is None and kernels.library.has_fast_bf16()
    return Store(
        kernels,
        format=QUANTIZATIONS.get(settings.quantization or "")
        or NARROWINGS.get(settings.dtype or ""),
        key=key,
        rounds_inputs=kernels.variant == "avx512_bf16"
        and (by_default or settings.dtype == "bfloat16"),
    )


@contextmanager
def _as_unavailable() -> Iterator[None]:
    try:
        yield
    except NeedsPeft as error:
        raise Unavailable(error.reason) from None


def stored_dtype(store: Store) -> str:
    """That of most of the weights. Quantized ones count as float16."""
    ((format, _),) = store.num_stored.most_common(1)
    return {Format.F32: "float32", Format.BF16: "bfloat16"}.get(format, "float16")


def own_code(kernels: Kernels) -> list[Path]:
    """What is cached also depends on these files, which change between versions of a checkout."""
    engine = Path(__file__).parent.parent
    sources = [engine / "verify.py", *engine.glob("native/**/*.py"), *engine.glob("weights/*.py")]
    return [library_path(kernels.variant), *sources]


def _find_description(key: str, verify: Callable[[], Verdict]) -> Description:
    if entry := read_entry(key):
        verdict = msgspec.msgpack.decode(entry)
    else:
        log.info("checking the compiled step against transformers, once for this checkpoint")
        write_entry(key, msgspec.msgpack.encode(verdict := verify()))
    if isinstance(verdict, str):
        raise Unavailable(verdict)
    return verdict


def _with_whole_pages(arguments: Arguments) -> Arguments:
    size = -(-arguments.block_size // PAGE) * PAGE
    if size != arguments.block_size:
        log.warning(
            "block_size is raised to %d: the compiled step needs a multiple of %d", size, PAGE
        )
    return msgspec.structs.replace(arguments, block_size=size)
