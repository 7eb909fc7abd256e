"""What kind of prompts LocalAI will send for a model. Only its YAML shows that."""

import contextlib
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from ....common.errors import LoadError
from ..backend_pb2 import ModelOptions, PredictOptions
from ..config.advice import advise, joins_chats, needs_own_template, read_usecases
from ..config.model_yaml import Definition

if TYPE_CHECKING:
    from ....common.pipeline.model import Model


@dataclass(frozen=True, slots=True)
class Prompts:
    are_untemplated: bool = False
    """A chat arrives as its texts joined by newlines, and so looks like a text to complete."""
    are_all_chats: bool = False
    triggers: tuple[str, ...] = ()
    """The words that begin a call, where LocalAI's grammar takes over."""

    def may_be_joined_chat(self, options: PredictOptions) -> bool:
        return self.are_untemplated and not options.UseTokenizerTemplate

    def is_joined_chat(self, options: PredictOptions) -> bool:
        """Its roles are lost, so the best that is left is to take it for one user's message."""
        has_media = options.Images or options.Videos or options.Audios
        is_chat = bool(self.are_all_chats or options.Tools or has_media)
        return is_chat and self.may_be_joined_chat(options)


def read_prompts(
    options: ModelOptions, definitions: Sequence[Definition], model: "Model"
) -> Prompts:
    """Also logs the lines that the YAML lacks. A YAML that cannot be read fails no load."""
    prompts = Prompts(triggers=tuple(each.word for each in options.GrammarTriggers if each.word))
    with contextlib.suppress(LoadError):
        for definition in definitions:
            advise(definition, model.config, model.codec)
        # LoadModel does not say which of them it is for. One with the tokenizer's template is told
        # apart by its requests.
        raw = [each for each in definitions if not needs_own_template(each)]
        if raw and model.codec.template and all(map(joins_chats, raw)):
            are_all_chats = all(
                uses and "completion" not in uses for uses in map(read_usecases, raw)
            )
            prompts = replace(prompts, are_untemplated=True, are_all_chats=are_all_chats)
    return prompts
