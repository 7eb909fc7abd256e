"""Reads what a checkpoint's JSON files say about it, without loading the model."""

import json
from pathlib import Path
from typing import Any

from ..errors import LoadError
from .schema import Checkpoint, Pooling, PoolingMode, Task

# Tried in order, as a part of LocalAI's `type:` and then of the checkpoint's architecture.
TASKS_BY_CLASS: dict[str, Task] = {
    "SentenceTransformer": "embed",
    "FeatureExtraction": "embed",
    "TokenClassification": "classify_tokens",
    "SequenceClassification": "rerank",
    "CrossEncoder": "rerank",
    "cross-encoder": "rerank",
    "ForCausalLM": "generate",
    "LMHeadModel": "generate",
    "ForConditionalGeneration": "generate",
    "ImageTextToText": "generate",
}
UNSERVED_TYPES = {
    "OpenVINO": ("OVModel",),
    "music": ("Musicgen",),
    "speech": (
        *("DiaFor", "OuteTTS", "Bark", "Vits", "SpeechT5", "Csm", "Parler", "Whisper"),
        *("TextToWaveform", "TextToSpeech", "SpeechSeq2Seq", "ForCTC"),
    ),
    "late-interaction": ("colbert",),
}
POOLING_MODES: dict[str, PoolingMode] = {
    "mean": "mean",
    "mean_tokens": "mean",
    "cls": "cls",
    "cls_token": "cls",
    "lasttoken": "last",
    "max": "max",
    "max_tokens": "max",
}
WINDOW_KEYS = ("max_position_embeddings", "n_positions", "max_seq_len", "seq_length")


def check_type(model_type: str) -> None:
    """Refuse a `type:` or an architecture that belongs to another kind of backend."""
    for kind, parts in UNSERVED_TYPES.items():
        if any(part in model_type for part in parts):
            raise LoadError(
                f"Enginebay does not serve {kind} models ({model_type}); "
                "keep this model on one of LocalAI's own backends"
            )


def read_checkpoint(folder: Path, model_type: str = "", task: Task | None = None) -> Checkpoint:
    config = read_json(folder / "config.json") or read_json(folder / "params.json")
    if not isinstance(config, dict):
        raise LoadError(f"{folder} has no config.json; the model must be a transformers checkpoint")
    architecture = (config.get("architectures") or [""])[0]
    check_type(architecture)
    pooling = _read_pooling(folder)
    text_config = config | (config.get("text_config") or config.get("llm_config") or {})
    inferred = "embed" if pooling else _task_of_class(architecture)
    fallback = "embed" if architecture.endswith(("Model", "ForMaskedLM")) else "generate"
    generation_config = read_json(folder / "generation_config.json") or {}
    return Checkpoint(
        path=str(folder),
        hf_config=config,
        task=task or _task_of_class(model_type) or inferred or fallback,
        window=_read_window(text_config),
        eos_token_ids=_as_ids(
            generation_config.get("eos_token_id", text_config.get("eos_token_id"))
        ),
        pooling=pooling or Pooling(),
    )


def read_json(path: Path) -> Any:
    """The file's content, or None if there is no such file."""
    if not path.is_file():
        return None
    try:
        return json.loads(path.read_bytes())
    except ValueError as error:
        raise LoadError(f"{path} is not valid JSON ({error}); download it again") from None


def _task_of_class(name: str) -> Task | None:
    return next((task for part, task in TASKS_BY_CLASS.items() if part in name), None)


def _as_ids(value: int | list[int] | None) -> tuple[int, ...]:
    return (value,) if isinstance(value, int) else tuple(value or ())


def _read_window(config: dict[str, Any]) -> int | None:
    window = next((config[key] for key in WINDOW_KEYS if config.get(key)), None)
    if window and config.get("model_type") in ("roberta", "xlm-roberta", "camembert", "mpnet"):
        return window - 2  # Their positions start after the padding id.
    return window


def _read_pooling(folder: Path) -> Pooling | None:
    """The sentence-transformers pipeline, if the checkpoint has one that pools."""
    modules = read_json(folder / "modules.json") or []
    paths = {module["type"].rpartition(".")[2]: module["path"] for module in modules}
    if "Pooling" not in paths:
        return None
    config = read_json(folder / paths["Pooling"] / "config.json") or {}
    # Older releases wrote one flag for each mode; newer ones write a name or a list of names.
    names = config.get("pooling_mode") or [
        key.removeprefix("pooling_mode_")
        for key, is_on in config.items()
        if key.startswith("pooling_mode_") and is_on
    ]
    names = [names] if isinstance(names, str) else names or ["mean"]
    return Pooling(
        mode=POOLING_MODES.get(names[0], "other") if len(names) == 1 else "other",
        normalize="Normalize" in paths,
        has_other_modules=bool(paths.keys() - {"Transformer", "Pooling", "Normalize"}),
        max_length=(read_json(folder / "sentence_bert_config.json") or {}).get("max_seq_length"),
    )
