import random
import shutil
from pathlib import Path

import pytest

from enginebay.common.errors import LoadError
from enginebay.common.text import windows
from enginebay.common.text.tokenizer import Tokenizer
from tests.checkpoints import GRANITE, MINILM, fetch
from tests.common.tasks.support import FAMILIES

WORDS = [
    "the ",
    "cat",
    " ",
    "\n\n",
    "   ",
    "1234567",
    "é",
    "東京",
    "🦉",
    "'s",
    "<|end_of_text|>",
    "?!",
]
TEXTS = {
    "mixed": "".join(random.Random(0).choices(WORDS, k=8000)),
    "letters": "b" + "a" * 20_000,
    "digits": "1" * 20_000,
    "emoji": "🦉" * 9000,
    "blanks": "a" + " " * 20_000 + "b",
}


@pytest.fixture(scope="module", params=[GRANITE, MINILM, "t5"])
def tokenizer(request):
    if request.param in FAMILIES:
        return Tokenizer.of(FAMILIES[request.param][0]())
    return Tokenizer.load(fetch(request.param, weights=False))


@pytest.mark.parametrize("name", TEXTS)
def test_windows_give_the_tokens_of_the_whole(tokenizer, name, monkeypatch):
    monkeypatch.setattr(windows, "WINDOW_CHARS", 2000)
    pieces = list(windows.encode_in_windows(tokenizer.encode_with_spans, TEXTS[name]))
    token_ids, spans = (
        [item for piece in side for item in piece] for side in zip(*pieces, strict=True)
    )
    assert (token_ids, spans) == tokenizer.encode_with_spans(TEXTS[name])
    assert name != "mixed" or len(pieces) > 10


def test_a_long_text_gets_its_special_tokens(tokenizer):
    text = "Some words. " * (windows.WINDOW_CHARS // 10)
    assert tokenizer.encode(text) == tokenizer.hf.encode(text, verbose=False)


@pytest.mark.parametrize("model", [GRANITE, MINILM])
@pytest.mark.parametrize("kept", [["config.json"], ["config.json", "tokenizer_config.json"]])
def test_a_checkpoint_without_its_tokenizer_fails_the_load(tmp_path, model, kept):
    for name in kept:
        shutil.copy(Path(fetch(model, weights=False), name), tmp_path)
    with pytest.raises(LoadError, match="tokenizer"):
        Tokenizer.load(str(tmp_path))
