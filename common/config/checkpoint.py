"""Reads what a checkpoint's JSON files say about it, without loading the model."""

import logging
from pathlib import Path
from typing import Any

from ..errors import LoadError, NotServed
from .generation_config import read_generation_config
from .json_files import read_object
from .schema import Checkpoint, Task, merge_text_config
from .sentence_transformers import Pipeline

log = logging.getLogger(__name__)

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
    "Seq2SeqLM": "generate",
    "MarianMTModel": "generate",
    "EncoderDecoderModel": "generate",
}
TASKS_BY_TYPE: dict[str, Task] = {"AutoModel": "embed", "Mamba": "generate"}
# With no head, or with one that we do not serve, a model still has hidden states to offer.
EMBEDDING_SUFFIXES = ("Model", "ForMaskedLM", "ForPreTraining", "ForQuestionAnswering")
UNSERVED_TYPES = {
    "OpenVINO": ("OVModel",),
    "music": ("Musicgen", "Pop2Piano"),
    "speech": (
        *("DiaFor", "OuteTTS", "Bark", "Vits", "SpeechT5", "Csm", "Parler", "Whisper"),
        *("VibeVoiceFor", "HiggsAudio", "FastSpeech", "Seamless", "Moonshine", "Speech2Text"),
        *("TTSFor", "SpeechEncoderDecoder", "CanaryFor", "CohereAsr"),
        *("TextToWaveform", "TextToSpeech", "TextToSpectrogram", "SpeechToText", "SpeechSeq2Seq"),
        "ForCTC",
    ),
    "late-interaction": ("colbert", "ColBERT", "MultiVectorEncoder"),
    "static embedding": ("StaticModel",),
    "sparse embedding": ("SparseEncoder",),
}
WINDOW_KEYS = ("max_position_embeddings", "n_positions", "max_seq_len", "seq_length")
# These count positions from after the padding id, so their first two are never used.
POSITIONS_AFTER_PADDING = (
    *("roberta", "roberta-prelayernorm", "xlm-roberta", "xlm-roberta-xl", "camembert", "mpnet"),
    *("longformer", "luke", "xmod", "data2vec-text"),
)


def check_type(model_type: str) -> None:
    """Refuse a `type:` or an architecture that belongs to another kind of backend."""
    for kind, parts in UNSERVED_TYPES.items():
        if any(part in model_type for part in parts):
            raise NotServed(f"Enginebay does not serve {kind} models ({model_type})")


def read_checkpoint(folder: Path, model_type: str = "", task: Task | None = None) -> Checkpoint:
    config = read_object(folder / "config.json") or read_object(folder / "params.json")
    if not config and (folder / "modules.json").is_file():
        raise NotServed(f"{folder} is a sentence-transformers pipeline with no config.json")
    if not config:
        raise LoadError(f"{folder} has no config.json; the model must be a transformers checkpoint")
    architecture: str = (config.get("architectures") or [""])[0]
    check_type(architecture)
    pipeline = Pipeline(folder, config)
    check_type(pipeline.kind)
    text_config = merge_text_config(config)
    task = (
        task
        or _task_of_type(model_type)
        or pipeline.task
        or _task_of_architecture(architecture, config.get("auto_map") or {})
    )
    generation_config = read_generation_config(folder, config)
    return Checkpoint(
        path=str(folder),
        hf_config=config,
        task=task,
        window=read_window(text_config),
        eos_token_ids=as_ids(
            generation_config.get("eos_token_id", text_config.get("eos_token_id"))
        ),
        pooling=pipeline.pooling(task, model_type),
        generation_config=generation_config,
    )


def is_encoder_decoder(checkpoint: Checkpoint) -> bool:
    """Whether both halves run. To embed, T5 runs its encoder alone."""
    return checkpoint.task == "generate" and bool(checkpoint.hf_config.get("is_encoder_decoder"))


def _task_of_type(model_type: str) -> Task | None:
    task = TASKS_BY_TYPE.get(model_type) or _task_of_class(model_type)
    if model_type and not task:
        log.warning("ignoring type %r, which names no task; the checkpoint decides", model_type)
    return task


def _task_of_class(name: str) -> Task | None:
    return next((task for part, task in TASKS_BY_CLASS.items() if part in name), None)


def _task_of_architecture(architecture: str, auto_map: dict[str, Any]) -> Task:
    if task := _task_of_class(architecture):
        return task
    # Some chat models with code of their own are named like a bare encoder (ChatGLMModel).
    is_bare = architecture.endswith(EMBEDDING_SUFFIXES) and "AutoModelForCausalLM" not in auto_map
    return "embed" if is_bare else "generate"


def as_ids(value: int | list[int] | None) -> tuple[int, ...]:
    return (value,) if isinstance(value, int) else tuple(value or ())


def read_window(config: dict[str, Any]) -> int | None:
    window = next((config[key] for key in WINDOW_KEYS if config.get(key)), None)
    if window and config.get("model_type") in POSITIONS_AFTER_PADDING:
        return window - 2
    return window
