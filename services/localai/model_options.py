"""Translates LocalAI's `ModelOptions` into a `ModelSpec`."""

import logging
from pathlib import PurePath
from typing import Any

from ...common.config.options import read_engine_args
from ...common.config.schema import LoraAdapter, ModelSpec
from ...common.errors import LoadError
from .backend_pb2 import ModelOptions

log = logging.getLogger(__name__)

SETTINGS_BY_FIELD = {
    "MaxModelLen": "max_model_len",
    "DType": "dtype",
    "LoadFormat": "load_format",
    "Quantization": "quantization",
    "GPUMemoryUtilization": "gpu_memory_utilization",
    "TensorParallelSize": "tensor_parallel_size",
    "EnforceEager": "enforce_eager",
    "TrustRemoteCode": "trust_remote_code",
    "SwapSpace": "swap_space",
    "DisableLogStatus": "disable_log_stats",
    "F16Memory": "f16",
    "MainGPU": "main_gpu",
    "Threads": "threads",
    "Tokenizer": "tokenizer",
}
# LocalAI sends these only if the user set them. Its defaults for llama.cpp, such as NGPULayers
# and MMap, come with every model and so deserve no warning.
LLAMA_CPP_FIELDS = frozenset(
    """
    DraftModel MMProj CacheTypeKey CacheTypeValue RopeScaling RopeFreqBase RopeFreqScale
    YarnExtFactor YarnAttnFactor YarnBetaFast YarnBetaSlow TensorSplit Overrides GrammarTriggers
    LoraBase NoKVOffload
    """.split()  # noqa: SIM905
)


def read_model_options(options: ModelOptions) -> ModelSpec:
    given = {field.name: value for field, value in options.ListFields()}
    for name in sorted(LLAMA_CPP_FIELDS & given.keys()):
        log.warning("ignoring %s, which is llama.cpp's; use engine_args instead", name)
    fields: dict[str, Any] = {
        # A float32 0.8 arrives as 0.800000011920929.
        setting: round(value, 6) if isinstance(value, float) else value
        for name, setting in SETTINGS_BY_FIELD.items()
        if (value := given.get(name)) is not None
    }
    per_prompt = {
        "image": options.LimitImagePerPrompt,
        "video": options.LimitVideoPerPrompt,
        "audio": options.LimitAudioPerPrompt,
    }
    if any(per_prompt.values()):
        fields["limit_mm_per_prompt"] = {kind: max(n, 1) for kind, n in per_prompt.items()}
    return ModelSpec(
        model=options.Model,
        model_file=options.ModelFile,
        models_dir=options.ModelPath,
        type=options.Type,
        context_size=options.ContextSize,
        adapters=_read_adapters(options),
        fields=fields,
        options=tuple(options.Options),
        engine_args=read_engine_args(options.EngineArgs, "EngineArgs"),
    )


def _read_adapters(options: ModelOptions) -> tuple[LoraAdapter, ...]:
    paths = list(options.LoraAdapters)
    scales = list(options.LoraScales) or [1.0] * len(paths)
    if len(scales) != len(paths):
        raise LoadError(
            f"LoraScales has {len(scales)} values for {len(paths)} LoraAdapters; "
            "give one for each, or none"
        )
    if options.LoraAdapter:
        paths.insert(0, options.LoraAdapter)
        scales.insert(0, options.LoraScale or 1.0)
    pairs = zip(paths, scales, strict=True)
    return tuple(LoraAdapter(PurePath(path).name, path, scale) for path, scale in pairs)
