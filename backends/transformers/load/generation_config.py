"""Reads an encoder-decoder model's generation_config, and names the settings that do not apply."""

import logging
from typing import Any

from ....common.config.checkpoint import as_ids
from ....common.config.schema import ModelConfig
from ....common.errors import LoadError
from ....common.text.tokenizer import Tokenizer
from ..sample.decoder_rules import DecoderRules
from .arguments import Arguments

log = logging.getLogger(__name__)

UNAPPLIED = {
    "num_beams": (1, "the engine has no beam search, and decodes as with num_beams=1"),
    "length_penalty": (1, "it only ranks beams"),
    "max_length": (None, "a request's max_tokens or the option max_new_tokens sets the limit"),
    "repetition_penalty": (1, "LocalAI's requests bring their own; over HTTP it is the default"),
    **dict.fromkeys(
        ("encoder_repetition_penalty", "guidance_scale", "num_return_sequences"),
        (1, "the engine does not apply it"),
    ),
    **dict.fromkeys(
        ("sequence_bias", "exponential_decay_length_penalty", "forced_decoder_ids"),
        (None, "the engine does not apply it"),
    ),
    **dict.fromkeys(
        ("penalty_alpha", "epsilon_cutoff", "eta_cutoff", "top_h", "watermarking_config"),
        (0, "the engine does not apply it"),
    ),
    "stop_strings": (None, "send them with each request"),
}
"""The settings that change what `generate` writes, each with its neutral value and the reason."""


def read_decoder_rules(
    config: ModelConfig, arguments: Arguments, given: dict[str, Any]
) -> DecoderRules:
    """`given` is the model's `GenerationConfig`, as a dictionary."""
    given = {name: value for name, value in given.items() if value is not None}
    start = given.get("decoder_start_token_id", given.get("bos_token_id"))
    if not isinstance(start, int):
        raise LoadError(
            f"{config.name} does not say which token its decoder starts with; set "
            "decoder_start_token_id in its generation_config.json"
        )
    for name, (neutral, reason) in UNAPPLIED.items():
        if given.get(name, neutral) != neutral:
            log.warning("ignoring the checkpoint's %s of %r: %s", name, given[name], reason)
    first = given.get("forced_bos_token_id")
    if arguments.forced_bos_token is not None:
        first = _special_token_id(config, arguments.forced_bos_token)
    if not config.options.sampling_defaults:
        return DecoderRules(decoder_start_token_id=start, forced_bos_token_id=first)
    ends = as_ids(given.get("eos_token_id"))
    bad_words = map(as_ids, given.get("bad_words_ids", ()))
    only_ends = {(), *((end,) for end in ends)}  # `generate` never bans these.
    return DecoderRules(
        decoder_start_token_id=start,
        forced_bos_token_id=first,
        forced_eos_token_id=as_ids(given.get("forced_eos_token_id")),
        eos_token_id=ends,
        # min_length counts the start token too.
        min_new_tokens=given.get("min_new_tokens", given.get("min_length", 1) - 1),
        no_repeat_ngram_size=given.get("no_repeat_ngram_size", 0),
        encoder_no_repeat_ngram_size=given.get("encoder_no_repeat_ngram_size", 0),
        bad_words_ids=tuple(ids for ids in bad_words if ids not in only_ends),
        suppress_tokens=as_ids(given.get("suppress_tokens")),
        begin_suppress_tokens=as_ids(given.get("begin_suppress_tokens")),
    )


def _special_token_id(config: ModelConfig, token: str) -> int:
    trust = config.settings.trust_remote_code
    known = Tokenizer.load(config.tokenizer_path, trust_remote_code=trust).added_tokens
    if token not in known:
        raise LoadError(
            f"forced_bos_token is {token!r}, which is not a special token of {config.name}; "
            f"its last ones are {', '.join(list(known)[-4:])}"
        )
    return known[token]
