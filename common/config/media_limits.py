"""Checks `limit_mm_per_prompt`, whose limits are a count or a mapping such as `{count: 2}`."""

import logging
from typing import Annotated, Any, get_args

from msgspec import Meta

from ..engine.requests import Modality
from ..errors import LoadError
from ..json_types import is_dict
from .engine_args import did_you_mean
from .options import convert

log = logging.getLogger(__name__)

Amount = Annotated[int, Meta(ge=0)]
MODALITIES = get_args(Modality)
SIZE_HINTS = ("width", "height", "num_frames", "length")
"""vLLM reserves memory for items of this size. They limit nothing."""


def check_media_limits(limits: dict[str, Any], engine: str) -> dict[str, Any]:
    """`limits`, with each number as an integer."""
    return {name: _check_limit(name, limit, engine) for name, limit in limits.items()}


def _check_limit(modality: str, limit: Any, engine: str) -> Any:
    name = f"limit_mm_per_prompt.{modality}"
    if modality not in MODALITIES:
        hint = did_you_mean(modality, MODALITIES)
        log.warning(
            "%s limits nothing, as requests hold only %s%s", name, "/".join(MODALITIES), hint
        )
    if not is_dict(limit):
        return convert(name, limit, Amount | None)
    for key in limit.keys() - {"count"}:
        if key not in SIZE_HINTS:
            hint = did_you_mean(key, ("count", *SIZE_HINTS))
            raise LoadError(f"{name} has no key {key!r}{hint or '; write {count: N}'}")
        if engine != "vllm":
            log.warning("ignoring %s.%s: only vLLM plans its memory by it", name, key)
    return {key: convert(f"{name}.{key}", value, Amount) for key, value in limit.items()}
