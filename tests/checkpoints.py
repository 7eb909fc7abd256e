"""The real models that tests use."""

import functools

from enginebay.common.config.hub import locate

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
GRANITE = "ibm-granite/granite-4.0-350m"
SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
FLAN_T5 = "google/flan-t5-small"
MINILM = "sentence-transformers/all-MiniLM-L6-v2"
CROSS_ENCODER = "cross-encoder/ms-marco-MiniLM-L6-v2"
NER = "dslim/bert-base-NER"


@functools.cache
def fetch(model, *, weights=True):
    """The local folder of a hub model."""
    return str(locate(model, weights=weights))
