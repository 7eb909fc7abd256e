"""Reads the files with which sentence-transformers wraps a model for embedding or reranking.

A setting that changes that library's answer is applied, or else the model is not served. So the
tables here list the settings that are understood, and any other is refused by name.
"""

from pathlib import Path
from typing import Any, NoReturn

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from ..errors import LoadError, NotServed
from .json_files import read_json, read_object
from .schema import Pooling, PoolingMode, Task, Wrapping

POOLING_MODES: dict[str, PoolingMode] = {
    "mean": "mean",
    "mean_tokens": "mean",
    "cls": "cls",
    "cls_token": "cls",
    "lasttoken": "last",
    "max": "max",
    "max_tokens": "max",
}
# The first module's settings are in `sentence_NAME_config.json`, by the first name that is found.
FILE_NAMES = ("bert", "roberta", "distilbert", "camembert", "albert", "xlm-roberta", "xlnet")
OLDER_KEYS = {
    "model_args": "model_kwargs",
    "tokenizer_args": "processor_kwargs",
    "config_args": "config_kwargs",
}
# For each `transformer_task`: the model's output that is taken, and the name that it gets.
OUTPUTS = {
    "feature-extraction": ("last_hidden_state", "token_embeddings"),
    "sequence-classification": ("logits", "scores"),
    "text-generation": ("logits", "causal_logits"),
}
APPLIED = {
    "": (
        *("max_seq_length", "do_lower_case", "transformer_task", "modality_config"),
        *("module_output_name", "processing_kwargs", *OLDER_KEYS.values()),
    ),
    "processor_kwargs": ("model_max_length", "truncation_side"),
    "processing_kwargs.text": ("max_length",),
}
# These change only speed or precision, or what `encode_query` and `encode_document` do.
WITHOUT_EFFECT = {
    "": ("backend", "unpad_inputs", "query_length", "document_length", "query_expansion"),
    "model_kwargs": ("trust_remote_code", "dtype", "torch_dtype", "attn_implementation"),
    "config_kwargs": ("trust_remote_code", "use_cache"),
    "processor_kwargs": ("trust_remote_code", "padding_side", "use_fast"),
    "processing_kwargs.text": ("padding", "padding_side", "pad_to_multiple_of", "logits_to_keep"),
}
TEXT_DEFAULTS = {"add_special_tokens": True, "truncation": "longest_first"}
PLAIN_DENSE = {
    "module_input_name": "sentence_embedding",
    "module_output_name": "sentence_embedding",
    "use_residual": False,
}
# Arguments of `apply_chat_template` itself. Any other is a variable of the template.
RENDERING_ARGUMENTS = frozenset(
    {"chat_template", "continue_final_message", "max_length", "truncation", "restore_suffix"}
)


class Module(Struct, frozen=True):
    """An entry of modules.json."""

    type: str
    path: str

    @property
    def name(self) -> str:
        """The class's name if it is the library's own, or else its whole path."""
        is_own = self.type.startswith("sentence_transformers.")
        return self.type.rpartition(".")[2] if is_own else self.type


def read_modules(folder: Path) -> list[Module]:
    path = folder / "modules.json"
    try:
        return msgspec.convert(read_json(path) or [], list[Module])
    except msgspec.ValidationError as error:
        raise LoadError(f"{path} must list modules ({error}); download it again") from None


class DenseLayer(Struct, frozen=True):
    folder: Path
    activation: str
    """The name of a class in `torch.nn`."""


def read_dense_layers(folder: Path) -> list[DenseLayer]:
    """Raises `LoadError` if one does more than multiply the pooled vector and activate it."""
    layers: list[DenseLayer] = []
    for path in (folder / each.path for each in read_modules(folder) if each.name == "Dense"):
        config = read_object(path / "config.json")
        activation: str = config.get("activation_function", "torch.nn.Tanh")
        unusual = [key for key, plain in PLAIN_DENSE.items() if (config.get(key) or plain) != plain]
        if unusual or not activation.startswith("torch.nn."):
            setting = (*unusual, "activation_function")[0]
            raise LoadError(f"the {setting} of {path} needs sentence-transformers' own code")
        layers.append(DenseLayer(path, activation.rpartition(".")[2]))
    return layers


class Pipeline:
    def __init__(self, folder: Path, hf_config: dict[str, Any]) -> None:
        self._folder, self._hf_config = folder, hf_config
        self._modules = read_modules(folder)
        self._settings = read_object(folder / "config_sentence_transformers.json")
        self.kind: str = self._settings.get("model_type") or "SentenceTransformer"
        self.task: Task | None = None
        if self._modules and self.kind == "CrossEncoder":
            self.task = "rerank"
        elif self._modules and [module.name for module in self._modules] != ["Transformer"]:
            self.task = "embed"

    def pooling(self, task: Task, model_type: str) -> Pooling:
        """`model_type` is LocalAI's `type:`."""
        if task == "generate" and self.task == "embed":
            try:
                return self._read()
            except LoadError:  # It can still generate.
                return Pooling(mode="other")
        if task == "rerank":
            pooling = self._read() if self.task == task else self._default_reranker()
            return replace(pooling, activation=self._activation())
        if task != "embed":
            return Pooling()
        if self._modules and self.task != "rerank":
            return self._read()
        return self._default_embedder() if "SentenceTransformer" in model_type else Pooling()

    def _default_embedder(self) -> Pooling:
        """What the library makes of a checkpoint that lists no modules."""
        is_causal = self._is_causal_lm() and self._hf_config.get("is_causal", True)
        return Pooling(mode="last" if is_causal else "mean", wrapping=Wrapping())

    def _default_reranker(self) -> Pooling:
        return Pooling(answers=("yes", "no") if self._is_causal_lm() else (), wrapping=Wrapping())

    def _is_causal_lm(self) -> bool:
        return (self._hf_config.get("architectures") or [""])[0].endswith("ForCausalLM")

    def _activation(self) -> str | None:
        # Each generation of sentence-transformers wrote it somewhere else.
        return (
            self._settings.get("activation_fn")
            or _section(self._hf_config, "sentence_transformers").get("activation_fn")
            or self._hf_config.get("sbert_ce_default_activation_function")
        )

    def _read(self) -> Pooling:
        first, *rest = self._modules
        if first.name != "Transformer" or Path(first.path) != Path():
            self._refuse(f"begins with the module {first.name} in {first.path or '.'}")
        files = (read_object(self._folder / f"sentence_{name}_config.json") for name in FILE_NAMES)
        found = next(filter(None, files), dict[str, Any]())
        encoder = {OLDER_KEYS.get(key, key): value for key, value in found.items()}
        processing = _section(encoder, "processing_kwargs")
        text = _section(processing, "text") | _section(processing, "common")
        self._check_settings(encoder, text)
        tokenizer = _section(encoder, "processor_kwargs")
        prompt_name = self._settings.get("default_prompt_name") or ""
        pooling = Pooling(
            max_length=text.get("max_length")
            or tokenizer.get("model_max_length")
            or encoder.get("max_seq_length"),
            truncation_side=tokenizer.get("truncation_side"),
            prompt=_section(self._settings, "prompts").get(prompt_name) or "",
            lower_case=bool(encoder.get("do_lower_case")),
            truncate_dim=self._settings.get("truncate_dim"),
            wrapping=self._wrapping(encoder),
        )
        return self._with_modules(pooling, rest, self._output(encoder))

    def _check_settings(self, encoder: dict[str, Any], text: dict[str, Any]) -> None:
        sections = {name: _section(encoder, name) for name in OLDER_KEYS.values()}
        sections |= {"": encoder, "processing_kwargs.text": text}
        unchanged = {"config_kwargs": self._hf_config, "processing_kwargs.text": TEXT_DEFAULTS}
        for name, section in sections.items():
            for key in section.keys() - {*APPLIED.get(name, ()), *WITHOUT_EFFECT[name]}:
                value = section[key]
                is_default = value == unchanged.get(name, {}).get(key)
                if not is_default and (key, value) != ("truncation", True):
                    older = {new: f"{old} or {new}" for old, new in OLDER_KEYS.items()}
                    place = f" in {older.get(name, name)}" if name else ""
                    self._refuse(f"sets {key} to {value!r}{place}")

    def _output(self, encoder: dict[str, Any]) -> str:
        """The name under which the model's output reaches the next module."""
        task = encoder.get("transformer_task") or "feature-extraction"
        if task not in OUTPUTS or (task != "feature-extraction" and self.task != "rerank"):
            self._refuse(f"has the transformer_task {task}")
        taken, name = OUTPUTS[task]
        if modalities := _section(encoder, "modality_config"):
            call = _section(modalities, "message") or _section(modalities, "text")
            found = call.get("method"), call.get("method_output_name")
            if (*found, encoder.get("module_output_name")) != ("forward", taken, name):
                self._refuse(f"reads text with the modality_config {call}")
        return name

    def _wrapping(self, encoder: dict[str, Any]) -> Wrapping | None:
        modalities = _section(encoder, "modality_config")
        if "message" not in modalities:
            return None
        variables = _section(_section(encoder, "processing_kwargs"), "chat_template")
        if arguments := sorted(RENDERING_ARGUMENTS & variables.keys()):
            self._refuse(f"sets {arguments[0]} in processing_kwargs.chat_template")
        if encoder.get("do_lower_case"):
            self._refuse("sets do_lower_case for a chat template")
        format = _section(modalities, "message").get("format")
        return Wrapping(is_required=True, is_structured=format == "structured", variables=variables)

    def _with_modules(self, pooling: Pooling, modules: list[Module], output: str) -> Pooling:
        """Adds what the modules after the first one do."""
        names = [module.name for module in modules]
        configs = [self._module_config(module) for module in modules]
        if not modules and (output == "scores" or self.task is None):
            return pooling
        if (output, names) == ("causal_logits", ["LogitScore"]):
            answers = configs[0].get("true_token_id"), configs[0].get("false_token_id")
            return replace(pooling, answers=tuple(id for id in answers if id is not None))
        if output != "token_embeddings" or not any("Pooling" in name for name in names):
            self._refuse(f"sends its {output} through {' and '.join(names) or 'no module'}")
        mode = _pooling_mode(configs[0], pooling.prompt) if names[0] == "Pooling" else "other"
        # Normalize can be set to work on something other than the vector.
        features = {configs[-1].get(f"module_{end}_name") for end in ("input", "output")}
        normalize = names[-1] == "Normalize" and features <= {None, "sentence_embedding"}
        others = modules[names[0] == "Pooling" : len(modules) - normalize]
        return replace(
            pooling,
            mode=mode,
            normalize=normalize,
            other_modules=tuple(module.name for module in others),
        )

    def _module_config(self, module: Module) -> dict[str, Any]:
        path = self._folder / module.path / "config.json"
        if module.name in ("Pooling", "Dense", "LogitScore") and not path.is_file():
            raise LoadError(
                f"modules.json names the folder {module.path}, but there is no {path}; copy or "
                "download the checkpoint with its subfolders"
            )
        return read_object(path) if module.path else {}

    def _refuse(self, what: str) -> NoReturn:
        raise NotServed(
            f"{self._folder} is a sentence-transformers pipeline that {what}, which Enginebay "
            "does not follow"
        )


def _section(config: dict[str, Any], key: str) -> dict[str, Any]:
    return config.get(key) or {}


def _pooling_mode(config: dict[str, Any], prompt: str) -> PoolingMode:
    if prompt and not config.get("include_prompt", True):
        return "other"
    # Older releases wrote one flag for each mode; newer ones write a name or a list of names.
    names = config.get("pooling_mode") or [
        key.removeprefix("pooling_mode_")
        for key, is_on in config.items()
        if key.startswith("pooling_mode_") and is_on
    ]
    names = [names] if isinstance(names, str) else names or ["mean"]
    return POOLING_MODES.get(names[0], "other") if len(names) == 1 else "other"
