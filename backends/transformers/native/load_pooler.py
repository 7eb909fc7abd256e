"""Loads an embedder, a reranker or a token classifier for the compiled step."""

import logging
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from ....common.config.schema import ModelConfig, Task
from ....common.config.sentence_transformers import DenseLayer, read_dense_layers
from ....common.errors import LoadError
from ...shared.pooling import answer_ids
from ..loop.arguments import Arguments, warn_unused
from ..loop.capacity import wanted_context
from ..loop.cores import count_threads
from ..weights.module import Module
from ..weights.safetensors import map_tensors
from ..weights.store import Store
from ..weights.tensor import Unavailable
from .library import Kernels
from .load import Verify, choose_variant, new_store, open_checkpoint, stored_dtype
from .models import ENCODERS, FAMILIES, Decoder, Encoder, read_pooling_description
from .ops import Graph, Value, activate, linear, tanh
from .pooler import CompiledPooler

log = logging.getLogger(__name__)

# More would leave the processor's cache, and gain nothing.
BATCH_TOKENS = 512
MAX_NUM_SEQS = 64
GGUF_DENSE_LAYERS = ("dense_2", "dense_3")


def check_pooling(config: ModelConfig) -> None:
    """Raise `Unavailable` for what only a generating model can have on the compiled step."""
    checkpoint = config.checkpoint
    if (model_type := checkpoint.hf_config.get("model_type")) not in FAMILIES | ENCODERS:
        raise Unavailable(f"the compiled step does not pool with {model_type} models")
    if config.adapters:
        raise Unavailable("it has LoRA adapters")
    if quantization := config.settings.quantization:
        raise Unavailable(f"quantization is {quantization}")
    if checkpoint.pooling.mode == "other":
        raise Unavailable("its kind of pooling needs sentence-transformers")
    _dense_layers(config)


def load_compiled_pooler(
    config: ModelConfig, arguments: Arguments, verify: Verify
) -> CompiledPooler:
    """Raises `Unavailable` if the model must run on torch."""
    settings, task, pooling = config.settings, config.checkpoint.task, config.checkpoint.pooling
    kernels = Kernels(choose_variant(arguments), count_threads(settings.threads))
    # A model that ranks by its next token is checked as one that generates.
    checked = "generate" if pooling.answers else task
    with open_checkpoint(config, kernels, verify, checked) as (description, checkpoint, key):
        model, store = read_pooling_description(description), new_store(kernels, settings, key)
        parts = task, answer_ids(config), _dense_layers(config)
        body, head = build_graphs(model, checkpoint, store, kernels, *parts)
        checkpoint.unread.discard("lm_head.weight")
    pooler = CompiledPooler(
        *(model, body, head, kernels, pooling),
        context_length=wanted_context(config),
        max_tokens=arguments.max_num_batched_tokens or BATCH_TOKENS,
        max_rows=settings.max_num_seqs or MAX_NUM_SEQS,
    )
    pooler.dtype_name = settings.dtype or stored_dtype(store)
    pooler.vocab_size = model.table(checkpoint).tensor().shape[0]
    warn_unused(settings, "cpu")
    formats = " and ".join(format.name for format, _ in store.num_bytes.most_common())
    log.info(
        "the model runs on the compiled step: %s kernels, %d threads, %s weights",
        *(kernels.variant, kernels.num_threads, formats),
    )
    return pooler


def build_graphs(
    model: Decoder | Encoder,
    checkpoint: Module,
    store: Store,
    kernels: Kernels,
    task: Task,
    answers: Sequence[int] = (),
    dense: Sequence[DenseLayer] = (),
) -> tuple[Graph, Graph | None]:
    """The model up to its last hidden states, and its head if it has one."""
    store.interleaves = isinstance(model, Encoder)  # They are small, so a copy costs little.
    body, head = Graph(store, kernels.library), Graph(store, kernels.library)
    body.output("states", states := model.states(body, checkpoint))
    x = head.input("states", states.width, lambda tokens: np.asarray(tokens.spans[0].embeddings))
    if answers and isinstance(model, Decoder):
        x = model.answer(x, checkpoint, answers)
    elif task != "embed":
        x = model.classify(x, checkpoint, per_token=task == "classify_tokens")
    for name in filter(checkpoint.__contains__, GGUF_DENSE_LAYERS):
        x = linear(x, checkpoint[name].linear())
    for layer in dense:
        x = _dense(x, layer)
    head.output("states", x)
    return body, head if head.ops else None


def _dense_layers(config: ModelConfig) -> list[DenseLayer]:
    modules = config.checkpoint.pooling.other_modules
    if lacking := set(modules) - ({"Dense"} if config.checkpoint.task == "embed" else set()):
        raise Unavailable(f"its pipeline has the module {min(lacking)}")
    try:
        return read_dense_layers(Path(config.checkpoint.path)) if modules else []
    except LoadError as error:
        raise Unavailable(str(error)) from None


def _dense(x: Value, layer: DenseLayer) -> Value:
    weights = Module.of(map_tensors([layer.folder / "model.safetensors"]))
    # The store's cache goes by a tensor's name, which all these layers share.
    x = linear(x, weights["linear"].linear(), min_bits=16)
    if layer.activation == "Identity":
        return x
    return tanh(x) if layer.activation == "Tanh" else activate(x, layer.activation.lower())
