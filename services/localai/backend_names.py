"""The names that a model's `backend:` key can give each engine."""

from ...backends import ENGINES

STOCK_ENGINES = ("transformers", "vllm", "sglang")
"""LocalAI has a backend of its own under each of these names."""

# LocalAI sends these names to its transformers backend, with `type:` overruled.
FORCED_TYPES = {
    "sentencetransformers": "SentenceTransformer",
    "huggingface-embeddings": "SentenceTransformer",
    "mamba": "Mamba",
    "transformers-musicgen": "MusicgenForConditionalGeneration",
}


def own_name(engine: str) -> str:
    return "enginebay" if engine == ENGINES[0] else f"enginebay-{engine}"


def engine_of(backend: str) -> str | None:
    """The engine behind one of our names, a stock name, or a stock build such as cuda12-vllm."""
    name = backend.lower().removesuffix("-development")
    if name in FORCED_TYPES or name.rpartition("-")[2] == own_name(ENGINES[0]):
        return ENGINES[0]
    # The hardware comes first in a name. vllm-omni and vllm-cpp are other backends.
    return next((engine for engine in ENGINES if name.rpartition("-")[2] == engine), None)
