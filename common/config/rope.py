"""Applies LocalAI's RoPE settings, which are llama.cpp's, to a checkpoint's config.json.

Every engine reads RoPE from that file, so one translation serves them all.
"""

import logging
import math
from typing import Any

from msgspec.structs import asdict, replace

from ..errors import LoadError
from ..gguf.rope import ORIGINAL_WINDOW
from ..json_types import is_dict
from .engines import ENGINE_TABLE
from .schema import Checkpoint, Rope

log = logging.getLogger(__name__)

ROPE_KEYS = frozenset({"rope_parameters", "rope_theta", "rope_scaling"})
YARN_KEYS = {"yarn_beta_fast": "beta_fast", "yarn_beta_slow": "beta_slow"}
# What describes one way of scaling. Other keys, such as rope_theta, outlive a change of it.
SCALING_KEYS = frozenset(
    {
        *("rope_type", "type", "factor", ORIGINAL_WINDOW, "beta_fast", "beta_slow", "truncate"),
        *("attention_factor", "attn_factor", "mscale", "mscale_all_dim"),
    }
)


def apply_rope(checkpoint: Checkpoint, rope: Rope, engine: str) -> Checkpoint:
    """The checkpoint with its config and window changed. What cannot apply warns by name."""
    given = [name for name, value in asdict(rope).items() if value is not None]
    if not given:
        return checkpoint
    text_config = checkpoint.text_section
    has_rope = text_config.get("position_embedding_type") not in ("nope", "absolute")
    if not (has_rope and ROPE_KEYS & text_config.keys() and checkpoint.window):
        _ignore(", ".join(given), "the model's config.json has no RoPE settings to change")
        return checkpoint

    own = _read_parameters(text_config)
    parameters = _scale(own, rope, checkpoint.window)
    parameters = _tune_yarn(parameters, rope, engine)
    if rope.rope_freq_base:
        parameters = parameters | {"rope_theta": rope.rope_freq_base}
    if parameters == own:
        return checkpoint
    window = _window(own, parameters, checkpoint.window)
    text_config = _write_parameters(text_config, parameters)
    # The engines multiply this by a linear factor themselves, but not by YaRN's.
    if "yarn" in (_kind(own), _kind(parameters)):
        linear_factor = parameters["factor"] if _kind(parameters) == "linear" else 1
        text_config["max_position_embeddings"] = math.ceil(window / linear_factor)
    log.info("RoPE is set to %s, which gives a window of %d tokens", parameters, window)
    return replace(checkpoint.with_text_section(text_config), window=window)


def fit_window(checkpoint: Checkpoint, length: int | None, engine: str) -> Checkpoint:
    """Extend the window by the checkpoint's own scaling. `length` is the context asked for."""
    text_config, window = checkpoint.text_section, checkpoint.window
    own = _read_parameters(text_config)
    factor = own.get("factor")
    if checkpoint.task != "generate" or not (window and isinstance(factor, int | float)):
        return checkpoint
    if _kind(own) == "yarn":
        # Model cards have users add YaRN to config.json, and leave the window there as it was.
        trained = own.get(ORIGINAL_WINDOW) or text_config.get(ORIGINAL_WINDOW) or window
        if (extended := int(trained * factor)) <= window:
            return checkpoint
        text_config = _write_parameters(text_config, own | {ORIGINAL_WINDOW: trained})
        text_config["max_position_embeddings"] = extended
        return replace(checkpoint.with_text_section(text_config), window=extended)
    if not has_dynamic_rope(checkpoint):
        return checkpoint
    trained = text_config.get("max_position_embeddings") or window
    if (length or window) <= trained:
        # Up to there it equals plain RoPE, which every engine and path computes alike.
        plain = _write_parameters(text_config, _unscaled(own) | {"rope_type": "default"})
        return replace(checkpoint.with_text_section(plain), window=trained)
    if engine in ENGINE_TABLE and engine != "transformers":
        raise LoadError(
            f"past {trained} tokens {engine} does not compute dynamic RoPE as transformers does; "
            f"set max_model_len to {trained}, or use the transformers engine"
        )
    return replace(checkpoint, window=int(trained * factor))


def has_dynamic_rope(checkpoint: Checkpoint) -> bool:
    """Whether the frequencies follow a sequence's length. With Hunyuan's `alpha` they are fixed."""
    own = _read_parameters(checkpoint.text_section)
    return _kind(own) == "dynamic" and not own.get("alpha")


def _read_parameters(text_config: dict[str, Any]) -> dict[str, Any]:
    """In transformers 5's form. Sliding layers with a RoPE of their own keep it."""
    parameters: dict[str, Any] = (
        text_config.get("rope_scaling") or text_config.get("rope_parameters") or {}
    )
    return parameters.get("full_attention") or parameters


def _write_parameters(text_config: dict[str, Any], parameters: dict[str, Any]) -> dict[str, Any]:
    """In the spelling that the file has, since a checkpoint's own code may know no other."""
    if text_config.get("rope_parameters") and not text_config.get("rope_scaling"):
        by_layer = text_config["rope_parameters"]
        if "full_attention" in by_layer:
            parameters = by_layer | {"full_attention": parameters}
        return text_config | {"rope_parameters": parameters}
    scaling = dict(parameters)
    theta = {"rope_theta": scaling.pop("rope_theta")} if "rope_theta" in scaling else {}
    is_plain = scaling in ({}, {"rope_type": "default"})
    scaling["type"] = scaling.get("type") or _kind(scaling)
    return text_config | theta | {"rope_scaling": None if is_plain else scaling}


def _scale(own: dict[str, Any], rope: Rope, window: int) -> dict[str, Any]:
    """`own` with the kind and factor of scaling that the settings ask for."""
    unscaled = _unscaled(own)
    trained = {ORIGINAL_WINDOW: own.get(ORIGINAL_WINDOW, window)}
    if is_dict(rope.rope_scaling):
        if rope.rope_freq_scale:
            _ignore("rope_freq_scale", "rope_scaling is a mapping, which has its own factor")
        parameters = unscaled | _checked(rope.rope_scaling)
        return trained | parameters if _kind(parameters) == "yarn" else parameters
    is_neutral = rope.rope_freq_scale == 1 and _kind(own) not in ("linear", "yarn")
    if not rope.rope_scaling and (is_neutral or not rope.rope_freq_scale):
        return own

    named = "rope_scaling" if rope.rope_scaling else "rope_freq_scale"
    kind = str(rope.rope_scaling or ("yarn" if _kind(own) == "yarn" else "linear")).lower()
    factor = round(1 / rope.rope_freq_scale, 4) if rope.rope_freq_scale else own.get("factor")
    if kind not in ("none", "linear", "yarn"):
        _ignore(named, f"it is {kind!r}; use none, linear, yarn or a mapping as in config.json")
    elif _kind(own) not in ("default", "linear", "yarn"):
        _ignore(named, f"the model has {_kind(own)} scaling, and no engine applies two kinds")
    elif kind == "linear" and "mrope_section" in own:
        _ignore(named, "the engines scale multimodal RoPE only with rope_scaling: yarn")
    elif kind == "none" or factor == 1:
        return own if _kind(own) == "default" else unscaled | {"rope_type": "default"}
    elif factor is None or factor < 1:
        _ignore(named, "set parameters.rope_freq_scale below 1; 0.25 gives four times the window")
    elif kind == _kind(own):
        return own | {"factor": factor} | (trained if kind == "yarn" else {})
    else:
        scaling = {"rope_type": kind, "factor": factor}
        return unscaled | scaling | (trained if kind == "yarn" else {})
    return own


def _unscaled(parameters: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in parameters.items() if key not in SCALING_KEYS}


def _checked(scaling: dict[str, Any]) -> dict[str, Any]:
    factor = scaling.get("factor")
    has_factor = isinstance(factor, int | float) and 1 <= factor < 2**20
    has_window = isinstance(scaling.get(ORIGINAL_WINDOW, 0), int)
    if _kind(scaling) == "default" or not (has_factor and has_window):
        raise LoadError(
            f"rope_scaling cannot be {scaling}; a mapping needs a rope_type and a factor of 1 or "
            "more, such as {rope_type: yarn, factor: 4}"
        )
    return scaling | {"rope_type": _kind(scaling), "factor": float(scaling["factor"])}


def _tune_yarn(parameters: dict[str, Any], rope: Rope, engine: str) -> dict[str, Any]:
    given = {k: v for k, v in asdict(rope).items() if k.startswith("yarn_") and v is not None}
    if _kind(parameters) != "yarn":
        if given:
            _ignore(", ".join(given), "YaRN is off; set rope_scaling: yarn and a rope_freq_scale")
        return parameters
    tuned = parameters | {key: given[name] for name, key in YARN_KEYS.items() if name in given}
    if 0 <= given.get("yarn_ext_factor", 1) != 1:  # To llama.cpp, a negative one is unset.
        _ignore("yarn_ext_factor", "in every engine's YaRN it is 1")
    if (gain := given.get("yarn_attn_factor", 1)) == 1:
        return tuned
    if engine == "sglang":
        return tuned | {"attn_factor": gain}
    if engine == "trtllm" or {"mscale", "mscale_all_dim"} & parameters.keys():
        _ignore("yarn_attn_factor", f"{engine} derives this model's factor from its mscale")
        return tuned
    # The others take the whole factor, in place of the one in the YaRN paper.
    usual = parameters.get("attention_factor") or 0.1 * math.log(parameters["factor"]) + 1
    return tuned | {"attention_factor": gain * usual}


def _window(own: dict[str, Any], parameters: dict[str, Any], window: int) -> int:
    if (_kind(own), own.get("factor")) == (_kind(parameters), parameters.get("factor")):
        return window
    trained: int = parameters.get(ORIGINAL_WINDOW) or own.get(ORIGINAL_WINDOW) or window
    if _kind(own) == "linear" and _kind(parameters) != "yarn":
        # Checkpoints disagree on whether their window counts a linear factor, so assume it does.
        return max(window, int(window * parameters.get("factor", 1) / own.get("factor", 1)))
    is_stretched = _kind(parameters) in ("linear", "dynamic", "yarn", "default")
    return int(trained * parameters.get("factor", 1)) if is_stretched else window


def _kind(parameters: dict[str, Any]) -> str:
    return parameters.get("rope_type") or parameters.get("type") or "default"


def _ignore(names: str, reason: str) -> None:
    log.warning("ignoring %s: %s", names, reason)
