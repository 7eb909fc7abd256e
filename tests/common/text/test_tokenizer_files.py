"""Tokenizers in each form that checkpoints ship, and their cached form."""

import base64
import io
import json

import pytest
import sentencepiece
import tokenizers
import transformers

from enginebay.common.text import tokenizer_files
from enginebay.common.text.tokenizer import Tokenizer
from tests.checkpoints import GRANITE, MINILM, fetch

TEXT = "the cat's mat, then  2026 héllo 🙂\n\tend"
PIECES = [*(bytes([byte]) for byte in range(256)), b"th", b"the"]


@pytest.fixture(autouse=True)
def own_cache(tmp_path_factory, monkeypatch):
    monkeypatch.setenv("ENGINEBAY_CACHE_DIR", str(tmp_path_factory.mktemp("cache")))


def write_json(path, **content):
    path.write_text(json.dumps(content))


def sentencepiece_folder(folder):
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(["the cat sat on the mat", "then the end"] * 9),
        model_writer=(model := io.BytesIO()),
        **{"vocab_size": 285, "model_type": "bpe", "byte_fallback": True, "minloglevel": 2},
    )
    (folder / "tokenizer.model").write_bytes(model.getvalue())
    write_json(folder / "tokenizer_config.json", tokenizer_class="LlamaTokenizer")


def tiktoken_folder(folder):
    lines = (f"{base64.b64encode(piece).decode()} {rank}\n" for rank, piece in enumerate(PIECES))
    (folder / "tiktoken.model").write_text("".join(lines))
    write_json(folder / "tokenizer_config.json", tokenizer_class="PreTrainedTokenizerFast")


def tekken_folder(folder):
    specials = ["<unk>", "<s>", "</s>", "[INST]"]
    write_json(
        folder / "tekken.json",
        config={"pattern": r"\s?\S+|\s+", "default_num_special_tokens": 4, "version": "v7"},
        vocab=[{"token_bytes": base64.b64encode(piece).decode()} for piece in PIECES],
        special_tokens=[{"rank": rank, "token_str": text} for rank, text in enumerate(specials)],
    )
    write_json(folder / "config.json", model_type="mistral")


@pytest.mark.parametrize("write", [sentencepiece_folder, tiktoken_folder, tekken_folder])
def test_a_checkpoint_without_tokenizer_json_loads(write, tmp_path):
    write(tmp_path)
    for _ in ("from its files", "from the cache"):
        tokenizer = Tokenizer.load(str(tmp_path))
        assert len(tokenizer.encode("the", add_special_tokens=False)) == 1
        assert tokenizer.decode(tokenizer.encode(TEXT, add_special_tokens=False)) == TEXT


@pytest.mark.parametrize(("added", "is_mended"), [("[INST]", True), ("<|im_start|>", False)])
def test_only_mistrals_own_tokenizer_has_its_pattern_mended(tmp_path, added, is_mended):
    vocabulary = {f"{id:x}": id for id in range(100_001)}  # transformers looks only at large ones.
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, []))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel()
    backend.save(str(tmp_path / "tokenizer.json"))
    write_json(tmp_path / "config.json", model_type="mistral", transformers_version="4.50.0")
    write_json(
        tmp_path / "tokenizer_config.json",
        tokenizer_class="PreTrainedTokenizerFast",
        added_tokens_decoder={"100001": {"content": added, "special": True}},
    )
    words = Tokenizer.load(str(tmp_path)).backend.pre_tokenizer.pre_tokenize_str("camelCase")
    assert len(words) == (2 if is_mended else 1)


@pytest.mark.parametrize("model", [GRANITE, MINILM])
def test_a_second_load_needs_no_transformers_and_tokenizes_as_it_does(model, monkeypatch):
    folder = fetch(model, weights=False)
    first, hf = Tokenizer.load(folder), transformers.AutoTokenizer.from_pretrained(folder)
    with monkeypatch.context() as patch:
        patch.delattr(tokenizer_files, "load_pretrained")
        second = Tokenizer.load(folder)
        text = f"{TEXT} {hf.pad_token} " * 20
        assert second.facts == first.facts
        assert second.encode(text) == (token_ids := hf.encode(text))
        assert second.decode(token_ids) == hf.decode(token_ids, clean_up_tokenization_spaces=False)
    assert second.hf.model_max_length == hf.model_max_length


def test_a_tokenizer_written_in_python_is_used_as_it_is(tmp_path):
    transformers.ByT5Tokenizer().save_pretrained(tmp_path)
    for _ in range(2):
        tokenizer = Tokenizer.load(str(tmp_path))
        assert tokenizer.encode("hi") == transformers.ByT5Tokenizer().encode("hi")
        assert tokenizer.token_bytes(tokenizer.encode("h")[0]) == b"h"
