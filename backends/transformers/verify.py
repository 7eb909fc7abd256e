"""Describes a checkpoint from transformers' own model, and checks the compiled step against it.

It runs once for each checkpoint, as `python -m THIS_MODULE FOLDER VARIANT THREADS TASK`, so that
the engine's process never pays for importing torch. Its last line is the verdict, in hexadecimal.
"""

import random
import sys
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
import torch
import transformers
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

from ...common.config.schema import Pooling, Task
from ...common.engine import Feature, PoolRequest
from .hf.model import Complete
from .hf.reference import build_reference
from .native.library import Kernels
from .native.load import Verdict
from .native.load_pooler import build_graphs
from .native.models import (
    ENCODERS,
    WRAPPERS,
    Description,
    read_description,
    read_pooling_description,
)
from .native.ops import Graph, Rope
from .native.pooler import CompiledPooler
from .native.trial import run_prompt
from .weights.module import Module
from .weights.safetensors import map_tensors, safetensors_files
from .weights.store import Store
from .weights.tensor import FLOAT_DTYPES, Tensor, Unavailable

CHUNKS = (slice(0, 7), slice(7, 11), slice(11, 12))
"""A prompt, a chunk that resumes it, and a decoded token."""
NUM_TOKENS = CHUNKS[-1].stop
TOLERANCE = 1e-3
POOLING: dict[Task, tuple[Any, Feature]] = {
    "embed": (transformers.AutoModel, Feature.EMBED_TOKENS),
    "rerank": (transformers.AutoModelForSequenceClassification, Feature.RERANK),
    "classify_tokens": (transformers.AutoModelForTokenClassification, Feature.CLASSIFY_TOKENS),
}
QUANTIZED_TOLERANCE = 0.1
"""The step rounds the inputs of weights that are stored quantized."""


@torch.no_grad()
def verify(folder: Path, kernels: Kernels, task: Task = "generate") -> Verdict:
    """Failures that are not the checkpoint's, such as a read error, raise."""
    config = AutoConfig.from_pretrained(folder, trust_remote_code=False)
    tensors = map_tensors(safetensors_files(folder))
    if task != "generate":
        return _verify_pooler(folder, config, tensors, kernels, task)
    is_wrapped = config.model_type in WRAPPERS
    auto_class = AutoModelForImageTextToText if is_wrapped else AutoModelForCausalLM
    try:
        model = build_reference(auto_class, config, tensors)
        description = _describe(model.get_decoder()) | _describe_wrapper(config)
        decoder = read_description(description)
        decoder.build(graph := Graph(Store(kernels), kernels.library), Module.of(tensors))
        if lacking := [name for name, each in model.named_parameters() if each.is_meta]:
            raise Unavailable(f"its checkpoint has no {lacking[0]}")
    except Unavailable as reason:
        return str(reason)
    is_long = (decoder.rope_switch or NUM_TOKENS) < NUM_TOKENS
    # Two experts can tie so closely that rounding decides, so a second prompt may speak for it.
    if any(_agree(graph, kernels, model, seed, is_long) for seed in range(2)):
        return description
    return "the compiled step does not give the model's own logits"


def _verify_pooler(
    folder: Path, config: Any, tensors: dict[str, Tensor], kernels: Kernels, task: Task
) -> Verdict:
    auto_class, output = POOLING[task]
    try:
        if config.model_type in ENCODERS:  # They are small, and some fuse their stored tensors.
            model = Complete(auto_class).from_pretrained(str(folder), dtype=torch.float32)
        else:
            model = build_reference(auto_class, config, tensors)
        family = read_pooling_description(description := _describe(model.base_model))
        graphs = build_graphs(family, Module.of(tensors), Store(kernels), kernels, task)
    except (Unavailable, ValueError) as reason:
        return str(reason)
    limits = {"context_length": NUM_TOKENS, "max_tokens": NUM_TOKENS, "max_rows": 1}
    pooler = CompiledPooler(family, *graphs, kernels, Pooling(), **limits)
    ids = random.Random(0).choices(range(config.vocab_size), k=NUM_TOKENS)
    inputs = {"input_ids": ids, "attention_mask": [1] * NUM_TOKENS}
    if getattr(config, "type_vocab_size", 0) > 1:
        inputs["token_type_ids"] = [int(index > 4) for index in range(NUM_TOKENS)]
    expected = model(**{name: torch.tensor([each]) for name, each in inputs.items()})[0][0].numpy()
    request = PoolRequest(output=output, token_ids=ids, segment_ids=inputs.get("token_type_ids"))
    actual = pooler.forward([request])[0].to_numpy()
    if np.abs(actual - expected).max() <= TOLERANCE * max(np.abs(expected).max(), 0.1):
        return description
    return "the compiled step does not give the model's own output"


def _describe(decoder: Any) -> Description:
    """The config with every default filled in, and RoPE as the model has worked it out."""
    config = decoder.config
    # A config may hold a window that its family never reads.
    unread = {"sliding_window", "layer_types"} - config.__dataclass_fields__.keys()
    description = {key: value for key, value in config.to_dict().items() if key not in unread}
    description["num_hidden_layers"] = config.num_hidden_layers
    if (rotary := getattr(decoder, "rotary_emb", None)) is None:
        return description
    is_longrope = rotary.rope_type == "longrope"
    switch = config.rope_parameters["original_max_position_embeddings"] if is_longrope else None
    kinds = rotary.rope_type if isinstance(rotary.rope_type, dict) else [""]
    return description | {
        "ropes": {kind: _rope(rotary, kind, switch) for kind in kinds},
        "rope_switch": switch,
    }


def _describe_wrapper(config: Any) -> Description:
    """What a vision model's own config says of its language model."""
    if config.model_type == "qwen3_vl":
        return {"deepstack_depth": len(config.vision_config.deepstack_visual_indexes)}
    if config.model_type == "gemma4":
        return {
            "placeholder_ids": [config.image_token_id, config.video_token_id, config.audio_token_id]
        }
    return {}


def _rope(rotary: Any, layer_type: str, switch: int | None) -> dict[str, Any]:
    prefix, arguments = (f"{layer_type}_", [layer_type]) if layer_type else ("", [])
    frequencies: list[tuple[float, ...]] = []
    for position in (0, switch or 0):
        rotary(torch.zeros(1), torch.tensor([[position]]), *arguments)
        frequencies.append(tuple(getattr(rotary, f"{prefix}inv_freq").tolist()))
    scale = float(getattr(rotary, f"{prefix}attention_scaling"))
    axes: list[int] = []
    if hasattr(rotary, "mrope_section"):  # Given each axis's number, it shows which it takes where.
        numbers = torch.arange(3)[:, None].repeat(1, count := len(frequencies[0]))
        axes = rotary.recomposition_frequencies(numbers)[:count].tolist()
    return msgspec.to_builtins(Rope(*frequencies, scale=scale, axes=tuple(axes)))


def _agree(graph: Graph, kernels: Kernels, model: Any, seed: int, is_long: bool) -> bool:
    ids = random.Random(seed).choices(range(graph.outputs["logits"][0].width), k=NUM_TOKENS)
    expected = model(torch.tensor([ids]), use_cache=False).logits[0].numpy()
    actual = np.concatenate(
        [*run_prompt(graph, kernels, [ids[each] for each in CHUNKS], is_long=is_long)]
    )
    spread = np.linalg.norm(expected - expected.mean(axis=-1, keepdims=True), axis=-1)
    errors = np.linalg.norm(actual - expected, axis=-1) / spread
    if graph.store.num_stored.keys() - FLOAT_DTYPES.keys():
        return bool(np.median(errors) <= QUANTIZED_TOLERANCE)
    return bool(errors.max() <= TOLERANCE)


if __name__ == "__main__":
    folder, variant, num_threads, task = sys.argv[1:]
    torch.set_num_threads(int(num_threads))
    verdict = verify(Path(folder), Kernels(variant, int(num_threads)), msgspec.convert(task, Task))
    sys.stdout.write("\n" + msgspec.msgpack.encode(verdict).hex())
