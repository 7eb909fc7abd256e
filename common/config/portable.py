"""Settings that only some engines have: each is translated for the engine, or warns by name."""

import logging
import os
import re

from msgspec.structs import replace

from ..errors import LoadError
from .engines import ENGINE_TABLE, EngineEntry
from .hub import locate
from .schema import Settings

log = logging.getLogger(__name__)

# llama.cpp's names and the engines' spellings, by the names that `EngineEntry.cache_types` uses.
# q8_0 is not fp8: it rounds differently, and a load with fp8 fails on hardware that lacks it.
CACHE_TYPES = {
    **dict.fromkeys(("f16", "fp16", "half"), "float16"),
    **dict.fromkeys(("f32", "fp32"), "float32"),
    "bf16": "bfloat16",
}


def fit_to_engine(settings: Settings, engine: str, models_dir: str, *, weights: bool) -> Settings:
    """`settings` with the draft model located, and the cache's type in the engine's own words."""
    if (entry := ENGINE_TABLE.get(engine)) is None:
        return settings
    for name, reason in entry.unused_settings.items():
        if getattr(settings, name):
            log.warning("ignoring %s: %s", name, reason)
            settings = replace(settings, **{name: None})
    cache_type = _choose_cache_type(settings, engine, entry)
    draft = settings.draft_model and _locate_draft(settings.draft_model, models_dir, weights)
    if draft:
        # Refusing min_p would refuse every request: LocalAI sends one unasked for many families.
        log.warning("draft_model turns min_p off, since %s cannot speculate with it", engine)
    return replace(settings, cache_type_k=cache_type, cache_type_v=cache_type, draft_model=draft)


def _choose_cache_type(settings: Settings, engine: str, entry: EngineEntry) -> str | None:
    pair = {"cache_type_k": settings.cache_type_k, "cache_type_v": settings.cache_type_v}
    given = {name: value.lower() for name, value in pair.items() if value}
    names = " and ".join(given)
    wanted, *others = {CACHE_TYPES.get(value, value) for value in given.values()} or {"auto"}
    if others:
        log.warning("ignoring %s: %s has one type for keys and values", names, engine)
        return None
    if wanted == "auto" or wanted == settings.dtype:
        return None
    if (chosen := entry.cache_types.get(wanted)) is None:
        choices = " or ".join(entry.cache_types)
        log.warning(
            "ignoring %s: %s keeps its KV cache in the model's dtype, or in %s, not %s",
            *(names, engine, choices, next(iter(given.values()))),
        )
    elif len(given) == 1:
        log.warning("%s: %s will keep both keys and values in %s", names, engine, chosen)
    return chosen


def _locate_draft(name: str, models_dir: str, weights: bool) -> str | None:
    """A draft model changes only the speed, so the model loads without one that is unusable."""
    if models_dir and not os.path.exists(name):
        # LocalAI joins the name to the models folder, even if it is a hub id or a URL.
        name = name.removeprefix(os.path.normpath(models_dir) + os.sep)
        name = re.sub(r"^(huggingface|hf):/+", "", name)
    try:
        if name.lower().endswith(".gguf"):
            raise LoadError(f"{name} is llama.cpp's; name a transformers checkpoint")
        return str(locate(name, within=models_dir, weights=weights))
    except LoadError as error:
        log.warning("ignoring draft_model: %s", error)
        return None
