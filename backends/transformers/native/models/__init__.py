"""The model families of the compiled step: a file for each, written in the vocabulary of `ops`."""

from typing import Any, TypeVar

import msgspec

from ...weights.tensor import Unavailable
from .bert import Bert, Roberta
from .decoder import Decoder
from .deepseek import DeepSeek
from .encoder import Encoder
from .gemma import Gemma
from .gemma4 import Gemma4
from .glm4_moe import Glm4Moe
from .gpt_oss import GptOss
from .granite import Granite
from .laguna import Laguna
from .lfm2 import Lfm2
from .llama import Llama
from .minimax_m2 import MiniMaxM2
from .ministral3 import Ministral3
from .modern_bert import ModernBert
from .nemotron_h import NemotronH
from .nomic_bert import NomicBert
from .phi import Phi
from .qwen3_5 import Qwen35

FAMILIES: dict[str, type[Decoder]] = {
    **dict.fromkeys(("llama", "mistral", "ministral", "mixtral", "phi3", "smollm3"), Llama),
    **dict.fromkeys(("qwen2", "qwen3", "qwen3_moe"), Llama),
    **dict.fromkeys(
        ("qwen2_vl_text", "qwen2_5_vl_text", "qwen3_vl_text", "qwen3_vl_moe_text"), Llama
    ),
    "ministral3": Ministral3,
    "glm4_moe": Glm4Moe,
    **dict.fromkeys(("granite", "granitemoe", "granitemoehybrid"), Granite),
    **dict.fromkeys(("gemma", "gemma2", "gemma3_text"), Gemma),
    "gemma4_text": Gemma4,
    "laguna": Laguna,
    "minimax_m2": MiniMaxM2,
    "phi": Phi,
    "gpt_oss": GptOss,
    **dict.fromkeys(("qwen3_5_text", "qwen3_5_moe_text", "qwen3_next"), Qwen35),
    **dict.fromkeys(("lfm2", "lfm2_moe"), Lfm2),
    "nemotron_h": NemotronH,
    **dict.fromkeys(("deepseek_v3", "glm4_moe_lite"), DeepSeek),
}
"""By transformers' `model_type`."""
ENCODERS: dict[str, type[Encoder]] = {
    "bert": Bert,
    **dict.fromkeys(("roberta", "xlm-roberta", "camembert"), Roberta),
    "modernbert": ModernBert,
    "nomic_bert": NomicBert,
}
WRAPPERS = {
    **dict.fromkeys(("idefics3", "smolvlm"), "llama"),
    "mistral3": "mistral",
    **{name: f"{name}_text" for name in ("gemma3", "gemma4", "qwen3_5", "qwen3_5_moe")},
    **{name: f"{name}_text" for name in ("qwen2_vl", "qwen2_5_vl", "qwen3_vl")},
}
"""Vision checkpoints, with their language model's family if its config names none.

In these, media change only what a `Span` can say.
"""

Family = TypeVar("Family")
Description = dict[str, Any]
"""A config as transformers completes it, with the `ropes` and the `rope_switch` of `Decoder`."""


def read_description(description: Description) -> Decoder:
    return _convert(description, FAMILIES[description["model_type"]])


def read_pooling_description(description: Description) -> Decoder | Encoder:
    family = ENCODERS.get(description["model_type"])
    return _convert(description, family) if family else read_description(description)


def _convert(description: Description, family: type[Family]) -> Family:
    try:
        return msgspec.convert(description, family)
    except msgspec.ValidationError as error:
        raise Unavailable(f"the compiled step cannot take its config: {error}") from None
