"""The interface between the core and an engine: token ids in, token ids out.

These structs cross a process boundary, so they hold plain data. The core has validated every id,
range and feature in a request before an engine sees it.
"""

from .disaggregation import Disaggregation
from .features import EngineInfo, Feature
from .protocol import Engine
from .requests import GenerateRequest, Media, Modality, PoolRequest
from .sampling import Sampling
from .steps import FinishReason, PromptInfo, Step, TokenLogprob

__all__ = [
    "Disaggregation",
    "Engine",
    "EngineInfo",
    "Feature",
    "FinishReason",
    "GenerateRequest",
    "Media",
    "Modality",
    "PoolRequest",
    "PromptInfo",
    "Sampling",
    "Step",
    "TokenLogprob",
]
