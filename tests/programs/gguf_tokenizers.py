"""Compares our GGUF tokenizers with llama.cpp's, in the environment that the benchmarks build.

usage: python -m tests.programs.gguf_tokenizers FILE.gguf...   compare on random awkward texts
       python -m tests.programs.gguf_tokenizers                record the ids that the tests expect
"""

import json
import random
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks import peers
from enginebay.common.text.tokenizer import Tokenizer
from tests.common.gguf.test_tokenizer import RECORDED
from tests.common.gguf.vocabularies import KINDS, TEXT, write_vocabulary

NUM_TEXTS = 1000
SAMPLE = (
    TEXT
    + "Привет, Мир! ΑΒγ İß ＡＢ１２ مرحبا ไทย 👩‍👩‍👧 \u3000\u2028 0.5e-10 def f(x):\n        return"
)


def llama_cpp_ids(files, texts):
    command = [peers.PYTHON, peers.HERE / "llama_tools.py", "tokenize", *files]
    answer = subprocess.run(
        command, input=json.dumps(texts), stdout=subprocess.PIPE, text=True, check=True
    )
    return json.loads(answer.stdout)


def record():
    with tempfile.TemporaryDirectory() as folder:
        files = [
            write_vocabulary(Path(folder, str(n)), keys) for n, keys in enumerate(KINDS.values())
        ]
        answers = llama_cpp_ids(files, [TEXT])
    names = {}
    for name, [token_ids] in zip(KINDS, answers, strict=True):
        names.setdefault(tuple(token_ids), []).append(name)
    RECORDED.write_text("".join(json.dumps([group, ids]) + "\n" for ids, group in names.items()))


def compare(files):
    rng = random.Random(0)
    starts = [[rng.randrange(len(SAMPLE)) for _ in range(6)] for _ in range(NUM_TEXTS)]
    texts = ["".join(SAMPLE[i : i + rng.randint(1, 12)] for i in row) for row in starts]
    num_wrong = 0
    for file, answers in zip(files, llama_cpp_ids(files, texts), strict=True):
        encode = Tokenizer.load(file).backend.encode
        wrong = [text for text, ids in zip(texts, answers, strict=True) if encode(text).ids != ids]
        example = f", such as {min(wrong, key=len)!r}" if wrong else ""
        sys.stdout.write(f"{file}: {len(wrong)} of {len(texts)} texts differ{example}\n")
        num_wrong += len(wrong)
    return num_wrong > 0


if __name__ == "__main__":
    sys.exit(compare(sys.argv[1:]) if sys.argv[1:] else record())
