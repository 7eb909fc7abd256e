"""What narrower weights cost in quality."""

import math
from pydoc_data.topics import topics

from enginebay.services.localai import backend_pb2 as pb

from . import sides
from .compare import Bench, console

NUM_PASSAGES = 12
PASSAGE_LENGTH = 1500


def perplexity(bench: Bench) -> None:
    """The perplexity of float32 and int8 weights, on Python's own language reference."""
    texts = sorted({text for text in topics.values() if len(text) >= PASSAGE_LENGTH})
    passages = [text[:PASSAGE_LENGTH] for text in texts[:NUM_PASSAGES]]
    request = pb.ScoreRequest(prompt="From the Python reference:\n\n", candidates=passages)
    for name, arguments in (("float32", {"dtype": "float32"}), ("int8", {"quantization": "int8"})):
        with sides.backend("transformers", **arguments) as (client, _):
            scores = client.call("Score", request).candidates
        count = sum(score.num_tokens for score in scores)
        value = math.exp(-sum(score.log_prob for score in scores) / count)
        console.print(f"{name}: {value:.3f} over {count:,} tokens")
