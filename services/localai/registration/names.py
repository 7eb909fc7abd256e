"""The names that a model's `backend:` key can give each engine."""

from ....backends import ENGINES

STOCK_ENGINES = ("transformers", "vllm", "sglang")
"""LocalAI has a backend of its own under each of these names."""
LLAMA_CPP = "llama-cpp"
STOCK_NAMES = (*STOCK_ENGINES, LLAMA_CPP)
"""The names that `register` can take."""

# LocalAI sends these names to its transformers backend, with `type:` overruled.
FORCED_TYPES = {
    "sentencetransformers": "SentenceTransformer",
    "huggingface-embeddings": "SentenceTransformer",
    "mamba": "Mamba",
    "transformers-musicgen": "MusicgenForConditionalGeneration",
}


def own_name(engine: str) -> str:
    return "enginebay" if engine == ENGINES[0] else f"enginebay-{engine}"


def is_cpu_build(name: str) -> bool:
    """LocalAI names a build for its hardware. One that is not named for the CPU may use a GPU."""
    return name.startswith("cpu-")


def resolve_alias(backend: str) -> str:
    """The name that LocalAI looks for in its backends folder."""
    name = backend.lower()
    if name in ("llama", "go-llama"):
        return LLAMA_CPP
    return "transformers" if name in FORCED_TYPES else name


def engine_of(backend: str) -> str | None:
    """The engine behind one of our names, a stock name, or a stock build such as cuda12-vllm."""
    name = resolve_alias(backend)
    if name == LLAMA_CPP:  # A build of it, such as cpu-llama-cpp, stays LocalAI's.
        return ENGINES[0]
    name = name.removesuffix("-development")
    if name.rpartition("-")[2] == own_name(ENGINES[0]):
        return ENGINES[0]
    # The hardware comes first in a name. vllm-omni and vllm-cpp are other backends.
    return next((engine for engine in ENGINES if name.rpartition("-")[2] == engine), None)
