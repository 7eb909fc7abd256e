"""Encoder-decoder models from text to text, with the tokenizers that their families use."""

import json
import re

import pytest
import sentencepiece
import transformers as hf

from enginebay.common.chat.messages import Chat, Message
from enginebay.common.constraints import Constraint
from enginebay.common.engine import Sampling
from enginebay.common.errors import InvalidRequest, LoadError, Unsupported
from enginebay.common.pipeline.request import Request
from enginebay.common.tasks.score import score
from tests.backends.transformers.helpers import reference_model
from tests.checkpoints import FLAN_T5, fetch
from tests.common.tasks.support import serve
from tests.tiny_encoder_decoders import build_encoder_decoder, generated
from tests.tiny_models import BOS

CORPUS = "the quick brown fox jumps over a lazy dog , yes or no ? then it naps in my warm den ."
PROMPTS = ["the quick fox", "a lazy dog naps ?", "no"]
ON_CPU = {"device": "cpu"}


def train_pieces(folder):
    """A SentencePiece model that, like T5's, has no braces, no newline and no byte fallback."""
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter([CORPUS, *CORPUS.split()] * 4),
        model_prefix=str(folder / "spiece"),
        **{"vocab_size": 60, "hard_vocab_limit": False, "minloglevel": 2},
        **{"pad_id": 0, "eos_id": 1, "unk_id": 2, "bos_id": -1},
    )
    model = sentencepiece.SentencePieceProcessor(str(folder / "spiece.model"))
    return [(model.id_to_piece(id), model.get_score(id)) for id in range(len(model))]


def build(folder, family):
    pieces, model_file = train_pieces(folder), str(folder / "spiece.model")
    vocab_file = folder / "vocab.json"
    ids = {piece: id for id, (piece, _) in enumerate(pieces)}
    vocab_file.write_text(json.dumps(ids | {"<s>": len(ids)}))
    if family == "t5":
        tokenizer = hf.T5Tokenizer(vocab=pieces, extra_ids=8)
    elif family == "marian":
        tokenizer = hf.MarianTokenizer(model_file, model_file, str(vocab_file))
    else:
        codes = list(hf.M2M100Tokenizer(str(vocab_file), model_file).lang_token_to_id)
        tokenizer = hf.M2M100Tokenizer(str(vocab_file), model_file, extra_special_tokens=codes)
    size = max(tokenizer.get_vocab().values()) + 1
    tokens = {"vocab_size": size, "pad_token_id": 0, "eos_token_id": 1, "bos_token_id": None}
    tokens |= {"decoder_start_token_id": 0}
    tokens |= {"decoder_vocab_size": size, "forced_eos_token_id": 1} if family == "marian" else {}
    return build_encoder_decoder(
        folder / "model", family, tokenizer, tokens, no_repeat_ngram_size=1
    )


@pytest.fixture(scope="module")
def t5(tmp_path_factory):
    return build(tmp_path_factory.mktemp("t5"), "t5")


async def complete(model, prompt, max_tokens=40, **fields):
    """The text, and the last output."""
    sampling = Sampling(max_tokens=max_tokens, temperature=0)
    outputs = [o async for o in model.generate(Request(prompt=prompt, sampling=sampling, **fields))]
    return "".join(output.text for output in outputs), outputs[-1]


def expected_texts(folder, prompts, max_tokens, **settings):
    tokenizer = hf.AutoTokenizer.from_pretrained(folder)
    model = reference_model(folder, hf.AutoModelForSeq2SeqLM)
    outputs = [generated(model, tokenizer.encode(p), max_tokens, **settings) for p in prompts]
    return tokenizer.batch_decode(outputs, skip_special_tokens=True)


def user(text):
    return Chat([Message("user", text)])


async def test_a_prompt_and_a_chat_give_generates_text(t5):
    async with serve(t5, engine_args=ON_CPU) as model:
        for prompt, expected in zip(PROMPTS, expected_texts(t5, PROMPTS, 40), strict=True):
            for form in (prompt, user(prompt)):
                text, last = await complete(model, form)
                assert text == expected
                assert last.prompt.num_tokens == len(model.tokenizer.hf.encode(prompt))
        with pytest.raises(Unsupported, match="prompt logprobs"):
            await score(model, "yes", ["no"])
        with pytest.raises(Unsupported, match="cannot continue"):
            chat = Chat([Message("user", "no"), Message("assistant", "yes")])
            await complete(model, chat, continue_final_message=True)


@pytest.mark.long
@pytest.mark.filterwarnings("ignore:Recommended. pip install sacremoses")
@pytest.mark.parametrize("family", ["marian", "m2m_100"])
async def test_tokenizers_written_in_python_give_generates_words(tmp_path, family):
    folder, arguments, settings = build(tmp_path, family), ON_CPU, {}
    if family == "m2m_100":
        arguments = ON_CPU | {"forced_bos_token": "__fr__"}
        settings = {
            "forced_bos_token_id": hf.AutoTokenizer.from_pretrained(folder).get_lang_id("fr")
        }
    async with serve(folder, engine_args=arguments) as model:
        texts = [(await complete(model, prompt, 60))[0] for prompt in PROMPTS]
    # These tokenizers strip a text's ends, which a stream cannot do.
    assert [text.strip() for text in texts] == expected_texts(folder, PROMPTS, 60, **settings)


@pytest.mark.long
async def test_an_unknown_language_is_refused(t5):
    with pytest.raises(LoadError, match="'fra_Latn', which is not a special token"):
        async with serve(t5, engine_args=ON_CPU | {"forced_bos_token": "fra_Latn"}):
            pass


@pytest.mark.parametrize(
    ("template", "expected"),
    [
        (None, "the fox\n\nyes"),
        ("no {{ messages[-1].content }}", "no yes"),
        ("no {{ messages[-1].content }}</s>", "no yes"),
    ],
)
async def test_a_chat_ends_in_one_eos(t5, template, expected):
    options = (f"chat_template:{template}",) if template else ()
    async with serve(t5, engine_args=ON_CPU, options=options) as model:
        _, last = await complete(
            model, Chat([Message("system", "the fox"), Message("user", "yes")]), 1
        )
        assert last.prompt_token_ids == model.tokenizer.hf.encode(expected)


@pytest.mark.long
async def test_a_forced_end_is_reported_as_the_limit(tmp_path):
    folder = build_encoder_decoder(tmp_path, "bart", forced_bos_token_id=BOS)
    async with serve(folder, engine_args=ON_CPU) as model:
        text, last = await complete(model, "the fox", 6)
    assert [text] == expected_texts(folder, ["the fox"], 6)
    assert (last.finish_reason, last.matched_stop, last.num_tokens) == ("length", None, 6)


@pytest.mark.long
async def test_sampling_defaults_false_leaves_only_the_first_tokens(tmp_path):
    folder = build_encoder_decoder(
        tmp_path, "bart", forced_bos_token_id=BOS, no_repeat_ngram_size=1
    )
    async with serve(folder, engine_args=ON_CPU, options=("sampling_defaults:false",)) as model:
        text, _ = await complete(model, "the fox", 20)
    free = {"no_repeat_ngram_size": 0, "forced_eos_token_id": None}
    assert [text] == expected_texts(folder, ["the fox"], 20, **free)
    assert [text] != expected_texts(folder, ["the fox"], 20)


async def test_grammars_hold_or_name_what_the_vocabulary_lacks(t5):
    async with serve(t5, engine_args=ON_CPU) as model:
        for pattern in ("yes|no", " a  b [a-e]", "[a-z]{3}( [a-z]{2})?"):
            text, last = await complete(model, "no", constraint=Constraint("regex", pattern))
            assert re.fullmatch(pattern, text)
            assert last.finish_reason == "stop"
        for constraint in (
            Constraint("json_schema", '{"type": "object"}'),
            Constraint("regex", "[{}]"),
            Constraint("regex", "a[{}]"),
        ):
            with pytest.raises(InvalidRequest, match="vocabulary cannot spell '"):
                await complete(model, "no", constraint=constraint)
        await model.close()


@pytest.mark.long
async def test_flan_t5():
    prompts = [
        "translate English to German: The house is wonderful.",
        "Review: awful. Good or bad?",
    ]
    async with serve(fetch(FLAN_T5), type="AutoModelForSeq2SeqLM", engine_args=ON_CPU) as model:
        texts = [(await complete(model, user(prompt), 12))[0] for prompt in prompts]
        assert texts == expected_texts(fetch(FLAN_T5), prompts, 12)
        text, last = await complete(model, prompts[0], stop=["s i"])
        assert (text, last.matched_stop) == ("Das Hau", "s i")
        # The grammar must allow the word as a text begins with it: one token, with its space.
        text, last = await complete(model, prompts[1], constraint=Constraint("regex", "good|bad"))
        assert (text, last.num_tokens) == ("bad", 2)
        await model.close()
