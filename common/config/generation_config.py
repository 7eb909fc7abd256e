"""Reads generation_config.json. Each setting that changes `generate`'s answer has a place here."""

import logging
from pathlib import Path
from typing import Any

import msgspec

from ..errors import LoadError
from .engines import ENGINE_TABLE
from .json_files import read_object
from .schema import Checkpoint, GenerationRules

log = logging.getLogger(__name__)

SAMPLING_KEYS: dict[str, tuple[str, type[int] | type[float]]] = {
    "temperature": ("temperature", float),
    "top_k": ("top_k", int),
    "top_p": ("top_p", float),
    "min_p": ("min_p", float),
    "typical_p": ("typical_p", float),
    "repetition_penalty": ("repetition_penalty", float),
    "max_new_tokens": ("max_tokens", int),
}
"""Defaults that a request can replace, with their names in `Sampling`."""
ID_LISTS = ("eos_token_id", "forced_eos_token_id", "suppress_tokens", "begin_suppress_tokens")
SEARCH = "every engine decodes one token at a time, as with num_beams=1"
REPLACED: dict[str, tuple[Any, str]] = {
    **dict.fromkeys(("num_beams", "num_beam_groups", "length_penalty"), (1, SEARCH)),
    **dict.fromkeys(("penalty_alpha", "diversity_penalty"), (0, SEARCH)),
    **dict.fromkeys(("dola_layers", "constraints", "force_words_ids"), (None, SEARCH)),
    "max_length": (None, "a request's max_tokens or the option max_new_tokens sets the limit"),
    "num_return_sequences": (1, "a request's n says how many it gets"),
}
"""The search, and how much is asked for, are the server's and the request's to choose. Each has its
neutral value and the reason."""
UNSUPPORTED: dict[str, Any] = {
    "guidance_scale": 1,
    "token_healing": False,
    "watermarking_config": None,
    "max_time": None,
}
UNSUPPORTED_IN_SAMPLING: dict[str, Any] = {"top_h": None, "epsilon_cutoff": 0, "eta_cutoff": 0}
"""No engine applies these two kinds. Each has its neutral value."""


def read_generation_config(folder: Path, hf_config: dict[str, Any]) -> dict[str, Any]:
    """The settings that have a value. An older checkpoint keeps them in config.json."""
    path = folder / "generation_config.json"
    given = read_object(path) if path.is_file() else hf_config
    return {name: value for name, value in given.items() if value is not None}


def read_sampling_defaults(given: dict[str, Any]) -> dict[str, Any]:
    defaults = {
        name: kind(value)
        for key, (name, kind) in SAMPLING_KEYS.items()
        if isinstance(value := given.get(key), int | float) and 0 <= value < 2**31
    }
    # Only an explicit false means greedy: many checkpoints that want sampling leave the key out.
    if given.get("do_sample") is False:
        defaults["temperature"] = 0.0
    return defaults


def read_rules(checkpoint: Checkpoint, engine: str) -> GenerationRules:
    """The rules for every request. A setting that `engine` cannot apply fails by name."""
    given = checkpoint.generation_config
    for name, (neutral, reason) in REPLACED.items():
        is_whole_window = name == "max_length" and given.get(name) == checkpoint.window
        if given.get(name, neutral) != neutral and not is_whole_window:
            log.warning("ignoring the checkpoint's %s of %r: %s", name, given[name], reason)
    unsupported = UNSUPPORTED | (UNSUPPORTED_IN_SAMPLING if given.get("do_sample") else {})
    if names := [name for name, off in unsupported.items() if given.get(name, off) != off]:
        raise _refusal(checkpoint, f"sets {', '.join(names)}, which no engine applies")
    rules = _convert(checkpoint)
    lacking = ENGINE_TABLE[engine].lacks_rules if engine in ENGINE_TABLE else ()
    if names := [name for name in rules.in_force if name in lacking]:
        problem = f"sets {', '.join(names)}, which the transformers engine applies and {engine} "
        raise _refusal(checkpoint, problem + "cannot")
    return rules


def _convert(checkpoint: Checkpoint) -> GenerationRules:
    given = checkpoint.generation_config | {"eos_token_id": checkpoint.eos_token_ids}
    for name in (*ID_LISTS, "stop_strings"):
        if isinstance(given.get(name), int | str):
            given[name] = [given[name]]
    if "min_new_tokens" in given:
        given.pop("min_length", None)
    try:
        return msgspec.convert(given, GenerationRules, strict=False)
    except msgspec.ValidationError as error:
        raise _refusal(checkpoint, f"is not valid ({error})") from None


def _refusal(checkpoint: Checkpoint, problem: str) -> LoadError:
    return LoadError(
        f"the generation config in {checkpoint.path} {problem}; correct it, or set the option "
        "sampling_defaults:false to serve the model without that file's settings"
    )
