"""The sampling settings that apply where an HTTP request is silent."""

import logging
from typing import Any

from msgspec.structs import replace

from ..config.schema import ModelConfig
from ..engine import Sampling
from ..errors import InvalidRequest
from .validation import Validator

log = logging.getLogger(__name__)


def usable_defaults(config: ModelConfig, validator: Validator) -> dict[str, Any]:
    """The configured defaults, by their names in `Sampling`, less those that the engine refuses.

    Otherwise every request would fail for a setting that it never sent.
    """
    usable: dict[str, Any] = {}
    for name, value in config.sampling_defaults.items():
        alone = replace(Sampling(), **{name: value})
        try:
            validator.check_sampling(alone)
            validator.check_features(alone)
        except InvalidRequest as error:
            log.warning("ignoring the default %s of %r: %s", name, value, error)
        else:
            usable[name] = value
    return usable
