"""llama.cpp's quantizer, logits and tokenizer. It runs in the peers' own environment.

usage: llama_tools.py quantize SOURCE.gguf TARGET.gguf TYPE
       llama_tools.py logits MODEL.gguf TOKEN_IDS.npy LOGITS.npy
       llama_tools.py tokenize MODEL.gguf... < TEXTS.json
       llama_tools.py pool MODEL.gguf < TOKEN_IDS.json
"""

import json
import sys

import llama_cpp as llama
import numpy as np
from llama_cpp._internals import LlamaModel


def quantize(source: str, target: str, kind: str) -> None:
    settings = llama.llama_model_quantize_default_params()
    settings.ftype = getattr(llama, f"LLAMA_FTYPE_MOSTLY_{kind}")
    sys.exit(llama.llama_model_quantize(source.encode(), target.encode(), settings))


def logits(path: str, source: str, target: str) -> None:
    """From token ids as [passages, tokens] to logits as [passages, tokens, vocabulary]."""
    passages = np.load(source)
    model = llama.Llama(path, n_ctx=passages.shape[1], logits_all=True)
    shape = (*passages.shape, model.n_vocab())
    output = np.lib.format.open_memmap(target, "w+", np.float32, shape)
    for rows, token_ids in zip(output, passages, strict=True):
        llama.llama_memory_clear(llama.llama_get_memory(model.ctx), True)
        model.reset()
        model.eval(token_ids.tolist())
        rows[:] = model.scores[: len(rows)]
    output.flush()


def tokenize(*paths: str) -> None:
    """Prints the ids of each text in each file's vocabulary, as JSON."""
    texts = [text.encode() for text in json.load(sys.stdin)]
    settings = llama.llama_model_default_params()
    settings.vocab_only = True
    models = (LlamaModel(path_model=path, params=settings, verbose=False) for path in paths)
    json.dump(
        [[model.tokenize(text, True, True) for text in texts] for model in models], sys.stdout
    )


def pool(path: str) -> None:
    """Prints the embedding of each list of token ids, as JSON."""
    model = llama.Llama(path, embedding=True, verbose=False)
    model.tokenize = json.loads  # `embed` takes only text.
    json.dump([model.embed(json.dumps(ids)) for ids in json.load(sys.stdin)], sys.stdout)


if __name__ == "__main__":
    {"quantize": quantize, "logits": logits, "tokenize": tokenize, "pool": pool}[sys.argv[1]](
        *sys.argv[2:]
    )
