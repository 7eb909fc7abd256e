"""The only thing that the suite may know about an engine: what it declares that it lacks.

A test of such a feature checks that the engine refuses it by name.
"""

from enginebay.common.engine import Feature

LACKS = {
    "transformers": set(),
    "vllm": {Feature.TYPICAL_P, Feature.REPETITION_WINDOW},
    "sglang": {Feature.TYPICAL_P},
    "trtllm": {Feature.TYPICAL_P, Feature.REPETITION_WINDOW},
}
