"""Tokenizers in each form that checkpoints ship, and their cached form."""

import base64
import io
import json
from types import SimpleNamespace

import pytest
import sentencepiece
import tokenizers
import transformers

from enginebay.common.text import tokenizer_files
from enginebay.common.text.tokenizer import Tokenizer
from tests.checkpoints import GRANITE, MINILM, SMOLLM, SMOLVLM, fetch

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


@pytest.mark.parametrize(
    ("added", "kind", "is_mended"),
    [
        ("[INST]", "PreTrainedTokenizerFast", True),
        ("[INST]", "LlamaTokenizerFast", True),
        ("<|im_start|>", "PreTrainedTokenizerFast", False),
    ],
)
def test_only_mistrals_own_tokenizer_has_its_pattern_mended(tmp_path, added, kind, is_mended):
    vocabulary = {f"{id:x}": id for id in range(100_001)}  # transformers looks only at large ones.
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, []))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel()
    backend.save(str(tmp_path / "tokenizer.json"))
    write_json(tmp_path / "config.json", model_type="mistral", transformers_version="4.50.0")
    write_json(
        tmp_path / "tokenizer_config.json",
        tokenizer_class=kind,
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
        assert second.info == first.info
        assert second.encode(text) == (token_ids := hf.encode(text))
        assert second.decode(token_ids) == hf.decode(token_ids, clean_up_tokenization_spaces=False)
    assert second.hf.model_max_length == hf.model_max_length


def test_a_tokenizer_written_in_python_is_used_as_it_is(tmp_path):
    transformers.ByT5Tokenizer().save_pretrained(tmp_path)
    for _ in range(2):
        tokenizer = Tokenizer.load(str(tmp_path))
        assert tokenizer.encode("hi") == transformers.ByT5Tokenizer().encode("hi")
        assert tokenizer.token_bytes(tokenizer.encode("h")[0]) == b"h"


def test_smollm_splits_an_indented_number_as_its_file_says():
    for _ in ("from its files", "from the cache"):
        tokenizer = Tokenizer.load(fetch(SMOLLM, weights=False))
        assert tokenizer.encode("\n\n\t12") == [14436, 33, 34]
    assert tokenizer.hf.encode("\n\n\t12") == [14436, 33, 34]


@pytest.mark.parametrize("kind", ["GPT2", "Llama", "Qwen2", "Gemma", "GPTNeoX", "Cohere"])
def test_every_stage_comes_from_the_file_whatever_class_is_named(tmp_path, kind):
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    vocabulary = {piece: id for id, piece in enumerate([*alphabet, "th", "20", "cat"])}
    merges = [("t", "h"), ("2", "0")]
    stated = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, merges, ignore_merges=True))
    stated.normalizer = tokenizers.normalizers.Lowercase()
    steps = tokenizers.pre_tokenizers
    stated.pre_tokenizer = steps.Sequence(
        [steps.Split(" ", "isolated"), steps.Digits(True), steps.ByteLevel(add_prefix_space=False)]
    )
    stated.decoder = tokenizers.decoders.ByteLevel()
    stated.save(str(tmp_path / "tokenizer.json"))
    write_json(tmp_path / "tokenizer_config.json", tokenizer_class=f"{kind}Tokenizer")
    tokenizer = Tokenizer.load(str(tmp_path))
    token_ids = tokenizer.encode(TEXT.title(), add_special_tokens=False)
    assert token_ids == stated.encode(TEXT).ids
    assert tokenizer.decode(token_ids) == TEXT


def test_a_setting_that_is_stated_beside_the_file_still_overrules_it(tmp_path):
    vocabulary = ["[UNK]", "[CLS]", "[SEP]", "[PAD]", "[MASK]", "a", "b", "c", "Cat", "cat"]
    ids = {piece: id for id, piece in enumerate(vocabulary)}
    transformers.BertTokenizer(ids, do_lower_case=False).save_pretrained(tmp_path)
    write_json(
        tmp_path / "tokenizer_config.json", tokenizer_class="BertTokenizer", do_lower_case=True
    )
    assert Tokenizer.load(str(tmp_path)).encode("Cat", add_special_tokens=False) == [ids["cat"]]


def test_a_media_processor_splits_text_as_the_core_does():
    folder = fetch(SMOLVLM, weights=False)
    processor = SimpleNamespace(tokenizer=transformers.AutoTokenizer.from_pretrained(folder))
    Tokenizer.load(folder).align(processor)
    stated = tokenizers.Tokenizer.from_file(f"{folder}/tokenizer.json")
    text = "<image>\n\n\t12"
    assert processor.tokenizer.encode(text) == stated.encode(text).ids
