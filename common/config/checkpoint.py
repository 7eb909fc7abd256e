"""Reads what a checkpoint's JSON files say about it, without loading the model."""

import json
import logging
from pathlib import Path
from typing import Any

from ..errors import LoadError, NotServed
from ..json_types import is_dict
from .schema import Checkpoint, Pooling, PoolingMode, Task, merge_text_config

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
    "sparse embedding": ("SparseEncoder",),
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
GENERATION_KEYS: dict[str, tuple[str, type[int] | type[float]]] = {
    "temperature": ("temperature", float),
    "top_k": ("top_k", int),
    "top_p": ("top_p", float),
    "min_p": ("min_p", float),
    "typical_p": ("typical_p", float),
    "repetition_penalty": ("repetition_penalty", float),
    "max_new_tokens": ("max_tokens", int),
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
    pipeline = read_object(folder / "config_sentence_transformers.json")
    check_type(pipeline.get("model_type") or "")
    listed: list[dict[str, str]] = read_json(folder / "modules.json") or []
    modules = {module["type"].rpartition(".")[2]: module["path"] for module in listed}
    text_config = merge_text_config(config)
    if "Pooling" in modules:
        inferred = "rerank" if pipeline.get("model_type") == "CrossEncoder" else "embed"
    else:
        inferred = _task_of_architecture(architecture, config.get("auto_map") or {})
    task = task or _task_of_type(model_type) or inferred
    encoder = read_object(folder / "sentence_bert_config.json")
    if task != "generate" and "message" in (encoder.get("modality_config") or {}):
        raise NotServed(
            f"{folder} wraps each text in a chat template before it embeds or ranks it, which "
            "Enginebay does not do"
        )
    generation_config = read_object(folder / "generation_config.json")
    return Checkpoint(
        path=str(folder),
        hf_config=config,
        task=task,
        window=read_window(text_config),
        eos_token_ids=as_ids(
            generation_config.get("eos_token_id", text_config.get("eos_token_id"))
        ),
        pooling=_read_pooling(folder, config, pipeline, modules),
        sampling_defaults=_read_sampling_defaults(generation_config),
    )


def is_encoder_decoder(checkpoint: Checkpoint) -> bool:
    """Whether both halves run. To embed, T5 runs its encoder alone."""
    return checkpoint.task == "generate" and bool(checkpoint.hf_config.get("is_encoder_decoder"))


def _read_sampling_defaults(generation_config: dict[str, Any]) -> dict[str, Any]:
    defaults = {
        name: kind(value)
        for key, (name, kind) in GENERATION_KEYS.items()
        if isinstance(value := generation_config.get(key), int | float) and 0 <= value < 2**31
    }
    # Only an explicit false means greedy: many checkpoints that want sampling leave the key out.
    if generation_config.get("do_sample") is False:
        defaults["temperature"] = 0.0
    return defaults


def read_json(path: Path) -> Any:
    """The file's content, or None if there is no such file."""
    if not path.is_file():
        return None
    try:
        return json.loads(path.read_bytes())
    except ValueError as error:
        raise LoadError(f"{path} is not valid JSON ({error}); download it again") from None


def read_object(path: Path) -> dict[str, Any]:
    """The JSON object in a file, which is empty if there is no such file."""
    value = read_json(path)
    if value and not is_dict(value):
        raise LoadError(f"{path} must hold a JSON object; download it again")
    return value or {}


def _section(config: dict[str, Any], key: str) -> dict[str, Any]:
    return config.get(key) or {}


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


def _read_pooling(
    folder: Path, config: dict[str, Any], pipeline: dict[str, Any], modules: dict[str, str]
) -> Pooling:
    encoder = read_object(folder / "sentence_bert_config.json")
    prompt = _section(pipeline, "prompts").get(pipeline.get("default_prompt_name", "")) or ""
    has_pooling = "Pooling" in modules
    pooling = read_object(folder / modules["Pooling"] / "config.json") if has_pooling else {}
    skips_prompt = prompt and not pooling.get("include_prompt", True)
    others = modules.keys() - {"Transformer", "Pooling", "Normalize"}
    return Pooling(
        mode="other" if skips_prompt else _pooling_mode(pooling),
        normalize="Normalize" in modules,
        has_other_modules=has_pooling and bool(others),
        max_length=encoder.get("max_seq_length"),
        prompt=prompt,
        lower_case=bool(encoder.get("do_lower_case")),
        truncate_dim=pipeline.get("truncate_dim"),
        # Each generation of sentence-transformers wrote it somewhere else.
        activation=pipeline.get("activation_fn")
        or _section(config, "sentence_transformers").get("activation_fn")
        or config.get("sbert_ce_default_activation_function"),
    )


def _pooling_mode(config: dict[str, Any]) -> PoolingMode:
    # Older releases wrote one flag for each mode; newer ones write a name or a list of names.
    names = config.get("pooling_mode") or [
        key.removeprefix("pooling_mode_")
        for key, is_on in config.items()
        if key.startswith("pooling_mode_") and is_on
    ]
    names = [names] if isinstance(names, str) else names or ["mean"]
    return POOLING_MODES.get(names[0], "other") if len(names) == 1 else "other"
