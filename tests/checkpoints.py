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


def reference_tokenizer(folder):
    """tokenizer.json as it is. `AutoTokenizer` would rebuild it from a class."""
    from transformers import PreTrainedTokenizerFast

    return PreTrainedTokenizerFast.from_pretrained(folder)


if __name__ == "__main__":
    for model in (SMOLLM, GRANITE, SMOLVLM, MINILM, CROSS_ENCODER, NER):
        fetch(model)
