"""Finds the lines that a model's YAML lacks. LocalAI knows of a model only what its YAML says."""

import logging
import os
from typing import TYPE_CHECKING

from ....common.config.schema import ModelConfig
from ....common.gguf.header import is_gguf
from ..registration.names import LLAMA_CPP
from .model_yaml import Definition

if TYPE_CHECKING:
    from ....common.pipeline.codec import Codec

log = logging.getLogger(__name__)

TEMPLATE_LINE = "`template: {use_tokenizer_template: true}`"
TEMPLATE_KEYS = ("template.chat", "template.chat_message", "template.completion", "template.edit")
# LocalAI lists a capability if any of these keys is set.
SHOW_VISION = ("mmproj", "template.multimodal")
SHOW_TOOLS = (
    *("function.json_regex_match", "function.response_regex", "function.xml_format_preset"),
    *("function.xml_format", "function.grammar.triggers", "function.grammar.schema_type"),
)
USECASES = {"embed": "embeddings", "rerank": "rerank", "classify_tokens": "token_classify"}
IMPLIED_BY = {"embeddings": "embeddings", "rerank": "reranking"}


def read_usecases(definition: Definition) -> list[str]:
    return [use.text().lower().removeprefix("flag_") for use in definition.items("known_usecases")]


def needs_own_template(definition: Definition) -> bool:
    """Whether LocalAI leaves chats to the model's template, as asked or by its own guess."""
    is_guessed = is_probed(definition) and not any(map(definition.find, TEMPLATE_KEYS))
    return is_guessed or definition.is_on("template.use_tokenizer_template")


def joins_chats(definition: Definition) -> bool:
    """Whether chats are meant for the model, and reach it as their texts joined by newlines."""
    model = definition.text("parameters.model")
    has_template = (
        needs_own_template(definition)
        or any(map(definition.find, (*TEMPLATE_KEYS, "roles")))
        or os.path.isfile(definition.root.path.parent / f"{model}.tmpl")
    )
    return not has_template and "chat" in (read_usecases(definition) or ["chat"])


def advise(definition: Definition, config: ModelConfig, codec: "Codec") -> None:
    """Log an error for a line without which answers are wrong, and a warning for any other."""
    path, usecases = definition.root.path, read_usecases(definition)
    is_chat = config.checkpoint.task == "generate" and codec.template is not None
    if is_chat and joins_chats(definition):
        log.error(
            "%s: LocalAI sends a chat as bare text, with no roles; add %s (or, for a model that "
            "only completes text, `known_usecases: [completion]`)",
            *(path, TEMPLATE_LINE),
        )
    is_chat = is_chat and "chat" in (usecases or ["chat"])
    if (hidden := _hidden_usecase(definition, config, is_chat)) and hidden not in usecases:
        wanted = ", ".join([*(usecases or ["chat"] * is_chat), hidden])
        log.warning(
            "%s: LocalAI does not list the model's %s; write `known_usecases: [%s]`",
            *(path, hidden, wanted),
        )
    shows_tools = is_probed(definition) or any(map(definition.find, SHOW_TOOLS))
    parses_calls = definition.is_on("template.use_tokenizer_template")
    if is_chat and parses_calls and codec.trained_tool_format and not shows_tools:
        log.warning(
            "%s: tools work, but LocalAI does not list them, and known_usecases has no word for "
            "them; add `function: {grammar: {schema_type: json}}`",
            path,
        )


def _hidden_usecase(definition: Definition, config: ModelConfig, is_chat: bool) -> str | None:
    if usecase := USECASES.get(config.checkpoint.task):
        return None if usecase in IMPLIED_BY and definition.is_on(IMPLIED_BY[usecase]) else usecase
    inputs = [modality.text() for modality in definition.items("known_input_modalities")]
    is_shown = "image" in inputs or any(map(definition.find, SHOW_VISION))
    sees = is_chat and "vision_config" in config.checkpoint.hf_config
    return "vision" if sees and not is_shown else None


def is_probed(definition: Definition) -> bool:
    """Under these names, LocalAI reads a GGUF file's header and asks for `ModelMetadata`."""
    model = definition.text("parameters.model")
    names_gguf = model.lower().endswith(".gguf") or is_gguf(definition.root.path.parent / model)
    return names_gguf and definition.text("backend") in (LLAMA_CPP, "")
