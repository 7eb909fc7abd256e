"""Embeds with ONNX Runtime, in the peers' environment: `onnx_embed.py MODEL TOKENIZER THREADS`.

Each line of input is a JSON list of texts and a batch size. Its answer is the seconds that they
took, with tokenizing and pooling, and the last text's vector.
"""

import json
import sys
import time

import numpy as np
import onnxruntime
from tokenizers import Tokenizer

model_file, tokenizer_file, num_threads = sys.argv[1:]
onnxruntime.disable_telemetry_events()
options = onnxruntime.SessionOptions()
options.intra_op_num_threads = int(num_threads)
session = onnxruntime.InferenceSession(model_file, options, ["CPUExecutionProvider"])
tokenizer = Tokenizer.from_file(tokenizer_file)
tokenizer.no_truncation()
tokenizer.enable_padding()


def embed(texts: list[str]) -> np.ndarray:
    encodings = tokenizer.encode_batch(texts)
    ids = np.array([each.ids for each in encodings])
    mask = np.array([each.attention_mask for each in encodings])
    inputs = {"input_ids": ids, "attention_mask": mask, "token_type_ids": 0 * ids}
    sums = np.einsum("btd,bt->bd", session.run(None, inputs)[0], mask.astype(np.float32))
    return sums / np.linalg.norm(sums, axis=1, keepdims=True)


for line in sys.stdin:
    texts, size = json.loads(line)
    started = time.perf_counter()
    vectors = [embed(texts[first : first + size]) for first in range(0, len(texts), size)]
    sys.stdout.write(json.dumps([time.perf_counter() - started, vectors[-1][-1].tolist()]) + "\n")
    sys.stdout.flush()
