"""Reads LocalAI's model YAML into a `ModelSpec`, through the `ModelOptions` that it would send."""

import logging
import os
import re
from pathlib import Path

from msgspec.structs import replace

from ....backends import SCRIPTED
from ....common.config.schema import ModelSpec
from ....common.errors import LoadError
from ..backend_pb2 import ModelOptions
from ..registration.names import FORCED_TYPES, engine_of
from .model_options import read_model_options
from .yaml_file import Value, read_nested_yaml, read_yaml
from .yaml_keys import FOR_FRONTEND, check_unread, flatten, leaf, read_fields, read_sampling

log = logging.getLogger(__name__)


HUB_PAGE = re.compile(r"https://huggingface\.co/([^/]+/[^/]+)/?")
GGUF_URI = re.compile(r"(?:\w+://|hf\.co/).*/([^/@?]+\.gguf)(?:[@?].*)?", re.IGNORECASE)
# What LocalAI sends where the file is silent, if a zero in its place would mean something.
LOCALAI_DEFAULTS = {"NBatch": 512, "NGPULayers": 99999999, "MMap": True, "FlashAttention": "auto"}


def read_model_yaml(path: Path, engine: str) -> ModelSpec:
    """For `serve`. The file's folder stands for the models folder, where relative paths start."""
    if not (definitions := read_definitions(path)):
        raise LoadError(f"{path} is empty; it needs at least `parameters: {{model: ID_OR_DIR}}`")
    definition, *others = definitions
    if others:
        others[0].root.fail("a second model starts here; one process serves one, so give it a file")
    spec = definition.read_spec(definition.read_options())
    if misread := definition.root.faults.misread:
        raise LoadError(min(misread))
    for message in sorted(definition.root.faults.refused):
        log.warning("%s", message)
    definition.check_backend(engine)
    if keys := [key for key in definition.values if key in FOR_FRONTEND.split()]:
        log.warning(
            "%s: LocalAI itself applies %s; a client that bypasses it must send its own",
            *(path, ", ".join(keys)),
        )
    return spec


def read_definitions(path: Path) -> list["Definition"]:
    """A file holds one model, a list of them, or a gallery's entry with the model's YAML inside."""
    if not (documents := read_yaml(path)):
        return []
    root, *unread = documents
    if root.is_mapping and (inner := root.mapping().get("config_file")):
        return [Definition(next(iter(read_nested_yaml(inner)), root), gallery_entry=root)]
    if unread:  # LocalAI reads only the first.
        message = "a second document starts here; keep one model in each file"
        root.faults.misread.add(unread[0].at(message))
    items = [item for item in root.items() if not item.is_null] if root.is_list else []
    return [Definition(item) for item in items or [root]]


class Definition:
    """One model's YAML. A value is checked only when it is read, and raises a `LoadError` then."""

    def __init__(self, root: Value, *, gallery_entry: Value | None = None) -> None:
        self.root = root
        self.gallery_entry = gallery_entry
        """What holds `root`, if the file is a gallery's and not an installed model's."""
        self.values = flatten(root)

    def find(self, key: str) -> Value | None:
        """`key` has a dot for each level of nesting."""
        return self.root.find(key)

    def text(self, key: str) -> str:
        return self.root.text_of(key)

    def is_on(self, key: str) -> bool:
        return (value := self.find(key)) is not None and value.boolean()

    def items(self, key: str) -> list[Value]:
        return value.items() if (value := self.find(key)) and value.is_list else []

    def names_model(self) -> bool:
        return bool(self.text("parameters.model") or self.find("artifacts"))

    def missing_downloads(self) -> dict[str, str]:
        """The URI of each file that LocalAI has yet to fetch, by its path."""
        files = self.items("download_files")
        if self.gallery_entry and (listed := self.gallery_entry.find("files")):
            files += listed.items()
        uris = {file.text_of("filename"): file.text_of("uri") for file in files}
        for uri in (self.text("parameters.model"), self.text("mmproj")):
            uris |= {_file_name(uri): uri} if GGUF_URI.fullmatch(uri) else {}
        folder = self.root.path.absolute().parent
        paths = {os.path.join(folder, name): uri for name, uri in uris.items()}
        return {path: uri for path, uri in paths.items() if not os.path.exists(path)}

    def read_options(self) -> ModelOptions:
        """What LocalAI sends in LoadModel. Keys that reach no backend warn."""
        values = self.values
        fields = LOCALAI_DEFAULTS | read_fields(values)
        if not self.names_model():
            stray = next((v for key, v in values.items() if leaf(key) == "model"), self.root)
            stray.fail("no model is named; nest it under `parameters:`, indented, as `model: ID`")
        check_unread(values)
        options = ModelOptions(**fields, ModelPath=str(self.root.path.absolute().parent))
        options.Type = FORCED_TYPES.get(self.text("backend").lower(), options.Type)
        _place_files(options, self.items("artifacts"))
        return options

    def read_spec(self, options: ModelOptions) -> ModelSpec:
        spec = read_model_options(options)
        return replace(spec, name=self.text("name"), sampling_defaults=read_sampling(self.values))

    def check_backend(self, engine: str) -> None:
        name = self.text("backend")
        named = engine_of(name)
        if named == engine or engine == SCRIPTED or not name:
            return
        advice = f"pass --engine {named} to follow the file" if named else "no engine has that name"
        message = f"backend is {name!r}, but this runs on {engine}; {advice}"
        log.warning("%s", self.values["backend"].at(message))


def _place_files(options: ModelOptions, artifacts: list[Value]) -> None:
    """Set the paths as LocalAI does. It keeps a hub model that it fetched as an artifact."""
    if found := HUB_PAGE.fullmatch(options.Model):
        options.Model = found[1]
    model_file = _file_name(options.Model)
    for artifact in artifacts[:1]:
        if repo := artifact.text_of("source.repo"):
            options.Model = model_file = options.Model or repo
        if key := artifact.text_of("resolved.cache_key"):
            model_file = f".artifacts/huggingface/{key}/snapshot"
    options.ModelFile = os.path.join(options.ModelPath, model_file)
    if options.DraftModel:
        options.DraftModel = os.path.join(options.ModelPath, options.DraftModel)
    if options.MMProj:
        options.MMProj = os.path.join(options.ModelPath, _file_name(options.MMProj))


def _file_name(name: str) -> str:
    """LocalAI downloads a file that is named by its URI when it starts."""
    return found[1] if (found := GGUF_URI.fullmatch(name)) else name
